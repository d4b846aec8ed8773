"""Computing on the host for a model that is too large for one GPU, while its code sees that GPU."""

import gc
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.backends import cudnn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

from dsbatch.models.calling import tensors_of

_MOVES = (Tensor.to, Tensor.type, Tensor.type_as, Tensor.cuda, Tensor.cpu)


@contextmanager
def as_if_on(model: nn.Module, device: torch.device) -> Iterator[None]:
    """The model's tensors, and those computed from them or asked for on a GPU, report that they are there.

    Any such tensor that the model keeps, as in a cache, is really moved there afterwards.
    """
    mode = _PretendedGpu(device)
    model._apply(mode.place)
    with ExitStack() as undo:
        undo.callback(setattr, cudnn, "enabled", cudnn.enabled)
        cudnn.enabled = False  # An RNN would give its weights to cuDNN.
        undo.enter_context(mode)
        yield
    model._apply(mode.forget)
    gc.collect()
    for tensor, is_on_gpu in list(mode.is_on_gpu.items()):
        if is_on_gpu:
            tensor.data = tensor.data.to(device)


class _PretendedGpu(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.is_on_gpu: Any = WeakIdKeyDictionary()
        attributes = vars(torch._C.TensorBase)
        self._answers = {
            attributes["device"].__get__: device,
            attributes["is_cuda"].__get__: True,
            attributes["is_cpu"].__get__: False,
            Tensor.get_device: device.index,
        }

    def place(self, tensor: Tensor) -> Tensor:
        self.is_on_gpu[tensor] = True
        return tensor

    def forget(self, tensor: Tensor) -> Tensor:
        self.is_on_gpu.pop(tensor, None)
        return tensor

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._answers:
            return self._answers[func] if self._seems_on_gpu(args[0]) else func(*args)
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        if func is Tensor.to and args[1:] and type(args[1]) is int:
            args = (args[0], "cuda", *args[2:])
        if type(kwargs.get("device")) is int:
            kwargs = kwargs | {"device": "cuda"}
        is_on_gpu = self._gives_gpu_tensors(func, args, kwargs)
        host_args, host_kwargs = tree_map(_on_host, (args, kwargs))
        result = host_args[0] if func is Tensor.cuda else func(*host_args, **host_kwargs)
        if func is Tensor.type and isinstance(result, str):
            return result.replace("torch.", "torch.cuda.") if is_on_gpu else result
        if func in _MOVES and result is args[0] and is_on_gpu != self._seems_on_gpu(result):
            result = result.clone()
        for tensor in tensors_of([*result] if isinstance(result, tuple) else result):
            if not any(tensor is argument for argument in args):
                self.is_on_gpu[tensor] = is_on_gpu
        return result

    def _seems_on_gpu(self, tensor: Tensor) -> bool:
        """An activation may come from TorchScript, whose calls no mode sees."""
        return bool(tensor.is_cuda or self.is_on_gpu.get(tensor, tensor.grad_fn is not None))

    def _gives_gpu_tensors(self, func: Any, args: Any, kwargs: Any) -> bool:
        if func in (Tensor.cuda, Tensor.cpu):
            return func is Tensor.cuda
        for argument in (*(args[1:] if func in _MOVES else ()), kwargs.get("device")):
            if isinstance(argument, Tensor):
                return self._seems_on_gpu(argument)
            if isinstance(argument, str | torch.device | type(torch.FloatTensor)):
                return "cuda" in str(argument)
        tensors = (leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        return any(map(self._seems_on_gpu, tensors))


def _on_host(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.cpu() if argument.is_cuda else argument
    if isinstance(argument, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(argument)):
        return "cpu"
    if type(argument) is type(torch.FloatTensor):
        return argument.dtype
    return argument.replace("torch.cuda.", "torch.") if isinstance(argument, str) else argument

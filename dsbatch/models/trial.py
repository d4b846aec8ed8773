"""Trying a model out before training, as on the device that it will train on.

A model's code may name that device, or ask where its input is. A trace on the host would then fail, or record
the wrong branch.
"""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only

from dsbatch.errors import reports_out_of_memory

_Result = TypeVar("_Result")
HOST = torch.device("cpu")


def run_trial(model: nn.Module, device: torch.device, work: Callable[[], _Result]) -> _Result:
    """Call `work` with the model on `device`, and then put the model back. `work` moves its own inputs.

    A model that needs several GPUs may not fit on one. `work` is then called again, and computes on the host
    while every tensor reports that it is on `device`.
    """
    if device.type != "cuda":
        return work()
    with torch.cuda.device(device):
        try:
            with _moved(model, device):
                return work()
        except Exception as error:
            if not reports_out_of_memory(f"{type(error).__name__}: {error}"):  # It may only quote the OOM.
                raise
        finally:
            gc.collect()  # A trace's tensors are in reference cycles.
            torch.cuda.empty_cache()
        with _caches_moved_afterwards(model, device), _AsIfOn(device):
            return work()


def moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def move_to_host(model: nn.Module) -> None:
    """For a model that was made on a GPU, where all stages' weights would otherwise take memory."""
    for tensor in chain(model.parameters(), model.buffers()):
        if tensor.is_cuda:
            tensor.data = tensor.data.cpu()


@contextmanager
def _moved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Unlike `Module.to`, this keeps the identity of buffers, by which a trace knows them."""
    homes = [(tensor, tensor.data) for tensor in chain(model.parameters(), model.buffers())]
    try:
        for tensor, home in homes:
            tensor.data = home.to(device)
        yield
    finally:
        for tensor, home in homes:
            # A lazy module, or one such as ActNorm, sets its weights in its first forward pass.
            if tensor.data.shape != home.shape:
                home = tensor.data.to(home.device)
            elif isinstance(tensor, nn.Parameter):
                home.copy_(tensor.data)
            tensor.data = home


@contextmanager
def _caches_moved_afterwards(model: nn.Module, device: torch.device) -> Iterator[None]:
    """A module that keeps a tensor from its forward pass believes it to be on the device."""
    before = {module: dict(vars(module)) for module in model.modules()}
    yield
    for module, attributes in before.items():
        for name, value in vars(module).items():
            if isinstance(value, Tensor) and value is not attributes.get(name):
                vars(module)[name] = value.to(device)


class _AsIfOn(TorchFunctionMode):
    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._answers = {
            vars(torch._C.TensorBase)["device"].__get__: device,
            vars(torch._C.TensorBase)["is_cuda"].__get__: True,
            vars(torch._C.TensorBase)["is_cpu"].__get__: False,
            Tensor.get_device: device.index,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in self._answers:
            return self._answers[func]
        if func in (torch.device, torch._C._nn._parse_to):
            return func(*args, **kwargs)
        args, kwargs = tree_map(_on_host, (args, kwargs))
        if func is Tensor.cuda:
            return args[0]
        if func is Tensor.to and args[1:] and type(args[1]) is int:
            args = (args[0], HOST, *args[2:])
        if type(kwargs.get("device")) is int:
            kwargs["device"] = HOST
        result = func(*args, **kwargs)
        is_type_name = func is Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if is_type_name else result


def _on_host(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return argument.cpu() if argument.is_cuda else argument
    if isinstance(argument, str | torch.device) and re.fullmatch(r"cuda(:\d+)?", str(argument)):
        return HOST
    if type(argument) is type(torch.FloatTensor):
        return argument.dtype
    return argument.replace("torch.cuda.", "torch.") if isinstance(argument, str) else argument

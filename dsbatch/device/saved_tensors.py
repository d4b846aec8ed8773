"""Finding the activations that an autograd graph holds for backward, by reading the graph.

Saved-tensor hooks would see them too, but `torch.func` refuses to run under hooks, and they strip a saved
weight of its attributes, such as Megatron's `main_grad`.
"""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cache
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch.autograd import Variable
from torch.multiprocessing.reductions import StorageWeakRef


class SavedStorages:
    def __init__(self, model: nn.Module) -> None:
        self._seen = {StorageWeakRef(parameter.untyped_storage()) for parameter in model.parameters()}

    def new_in(self, outputs: Iterable[Any]) -> Iterator[torch.UntypedStorage]:
        """The storages that the outputs' graph has saved, except weights and those yielded before."""
        for tensor in _saved_in(outputs):
            is_dense = type(tensor) is torch.Tensor and tensor.layout is torch.strided
            if is_dense and not isinstance(tensor._base, nn.Parameter):
                storage = tensor.untyped_storage()
                if (key := StorageWeakRef(storage)) not in self._seen:
                    self._seen.add(key)
                    yield storage


def before_each_backward(observe: Callable[[Iterable[Any]], None]) -> AbstractContextManager[Any]:
    """A context in which `observe` gets the outputs that a backward pass is about to start from."""
    return patch.object(Variable, "_execution_engine", _ObservedEngine(Variable._execution_engine, observe))


class _ObservedEngine:
    """Stands for autograd's engine, which Megatron's pipeline calls directly."""

    def __init__(self, engine: Any, observe: Callable[[Iterable[Any]], None]) -> None:
        self._engine = engine
        self._observe = observe

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        is_recomputation = torch._C._current_graph_task_id() != -1
        if kwargs.get("accumulate_grad") and not is_recomputation:
            self._observe(args[0] if args else kwargs["tensors"])
        return self._engine.run_backward(*args, **kwargs)


def _saved_in(outputs: Iterable[Any]) -> Iterator[Any]:
    nodes = {getattr(output, "grad_fn", None) for output in outputs}
    pending: list[Any] = list(filter(None, nodes))
    while pending:
        node = pending.pop()
        for name in _saved_names(type(node)):  # type: ignore[arg-type]
            with suppress(RuntimeError):  # An earlier backward pass has freed this node's tensors.
                saved = getattr(node, name)
                for one in saved if isinstance(saved, tuple) else [saved]:
                    yield from _held_by(one)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in nodes:
                nodes.add(earlier)
                pending.append(earlier)


def _held_by(saved: Any) -> list[Any]:
    """Nothing is unpacked, as that would recompute a checkpoint. PyTorch shows `data` from 2.8 on."""
    unpack = getattr(saved, "unpack_hook", None)
    if not inspect.isfunction(unpack):
        return [getattr(saved, "data", None)]
    frame = inspect.getclosurevars(unpack).nonlocals.get("frame")  # A checkpoint holds only its inputs.
    return [getattr(argument, "data", None) for argument in getattr(frame, "saved_args", ())]


@cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]

"""Trying a model out before training, as on the device that it will train on.

A model's code may name that device, or ask where its input is. A trace on the host would then fail, or record
the wrong branch.
"""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dsbatch.errors import reports_out_of_memory
from dsbatch.models.pretended_gpu import as_if_on

_Result = TypeVar("_Result")
HOST = torch.device("cpu")


def run_trial(model: nn.Module, device: torch.device, work: Callable[[], _Result]) -> _Result:
    """Call `work` with the model on `device`, and then put the model back. `work` moves its own inputs.

    A model that needs several GPUs may not fit on one. `work` is then called again, and computes on the host
    while the tensors that would be on `device` report that they are.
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
        with as_if_on(model, device):
            return work()


def moved(value: Any, device: torch.device) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), value)


def move_to_host(model: nn.Module) -> None:
    """For a model that was made on a GPU, where all stages' weights would otherwise take memory."""

    def to_host(tensor: Tensor) -> Tensor:
        if tensor.is_cuda:
            tensor.data = tensor.data.cpu()
        return tensor

    model._apply(to_host)


@contextmanager
def _moved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """As `Module.to`, but each tensor keeps its identity, by which a trace knows it."""
    homes: dict[Tensor, Tensor] = {}

    def to_device(tensor: Tensor) -> Tensor:
        homes.setdefault(tensor, tensor.data)
        tensor.data = tensor.data.to(device)
        return tensor

    def back(tensor: Tensor) -> Tensor:
        home = homes.get(tensor)
        # A lazy module, or one such as ActNorm, sets its weights in its first forward pass.
        if home is None or home.shape != tensor.data.shape:
            home = tensor.data.to(HOST if home is None else home.device)
        elif isinstance(tensor, nn.Parameter):
            home.copy_(tensor.data)
        tensor.data = home
        return tensor

    try:
        model._apply(to_device)
        yield
    finally:
        model._apply(back)

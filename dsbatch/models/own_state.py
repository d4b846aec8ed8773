"""Noticing that a forward pass has changed state that a model or a trainer keeps for itself."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn


class _Summary(NamedTuple):
    shape: tuple[int, ...]
    total: float


class OwnState:
    """The attributes and frozen parameters of `owners`, and the buffers of the model, each as a sum."""

    def __init__(self, model: nn.Module, owners: list[Any]) -> None:
        self._model, self._owners = model, owners
        self._before = dict(self._summaries())

    def has_been_initialised(self) -> bool:
        """True if a module's state has changed at all, or another owner has a new tensor or fraction."""
        for (owner, name), now in self._summaries():
            before = self._before.get((owner, name))
            if isinstance(owner, nn.Module) and before != now:
                return True
            if before is None and (now.shape or not now.total.is_integer()):
                return True
        return False

    def running_statistic(self) -> str | None:
        """The name of a module's state that has moved as a running mean does. A counter stays whole."""
        for (owner, name), now in self._summaries():
            before = self._before.get((owner, name))
            is_comparable = isinstance(owner, nn.Module) and before and before.shape == now.shape
            if is_comparable and before != now and not now.total.is_integer():
                return f"{type(owner).__name__}.{name}"
        return None

    def _summaries(self) -> Iterator[tuple[tuple[Any, str], _Summary]]:
        tables = [(owner, vars(owner)) for owner in self._owners]
        tables += [(module, module._buffers) for module in self._model.modules()]
        for module in filter(lambda owner: isinstance(owner, nn.Module), self._owners):
            frozen = {
                name: each.data
                for name, each in module.named_parameters(recurse=False)
                if not each.requires_grad
            }
            tables.append((module, frozen))
        for owner, table in tables:
            for name, value in table.items():
                if name == "training" or name.startswith(
                    ("ds_", "applied_pre_backward")
                ):  # The last are ZeRO's.
                    continue
                if isinstance(value, int | float):
                    yield (owner, name), _Summary((), 0.0 if value != value else float(value))
                elif type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta:
                    yield (owner, name), _Summary(tuple(value.shape), _total(value))


def _total(tensor: torch.Tensor) -> float:
    is_statistic = tensor.is_floating_point() and tensor.element_size() > 1
    if not is_statistic and (tensor.numel() > 1 or tensor.is_complex()):
        return 0.0  # A mask, or quantized weights.
    return float(tensor.detach().sum().nan_to_num())

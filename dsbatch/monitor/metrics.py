"""The figures that a `loss_fn` returns beside its loss, and their weighted means over a step."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np
import torch

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError


def loss_and_metrics(result: Any) -> tuple[torch.Tensor, Mapping[str, Any]]:
    """`result` is a loss, a pair of a loss and a dict, or an output with a `loss`, as Hugging Face's are."""
    loss, metrics = result, {}
    if isinstance(result, Mapping):
        loss = result.get("loss")
        metrics = {name: value for name, value in result.items() if name != "loss" and _is_number(value)}
    elif hasattr(result, "loss"):
        loss = result.loss
    elif isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        loss, metrics = result
        if wrong := [name for name, value in metrics.items() if not _is_number(value)]:
            raise SettingError(f'The metric "{wrong[0]}" is not one number. Return its mean over the batch.')
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise SettingError(
            "loss_fn must return the batch's mean loss, as a tensor of one number, as (loss, metrics), or in "
            "a model's output. A Hugging Face model has a loss only if it is given labels."
        )
    return loss, metrics


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)


class MetricMeans:
    """The ranks agree on the names once, and then send only numbers, in the step's own all-gather."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._names: list[str] = []
        self._sums: dict[str, tuple[Any, float]] = {}

    def clear(self) -> None:
        self._sums = {}

    def add(self, metrics: Mapping[str, Any], weight: float) -> None:
        """A tensor stays on its device until the step has ended."""
        for name, value in metrics.items() if weight else ():
            total, weights = self._sums.get(str(name), (0.0, 0.0))
            number = value.detach().float() if isinstance(value, torch.Tensor) else value
            self._sums[str(name)] = total + weight * number, weights + weight

    def own_values(self) -> list[float]:
        sums = (self._sums.get(name, (0, 0)) for name in self._names)
        return [not self._sums.keys() <= set(self._names), *(float(each) for pair in sums for each in pair)]

    def means(self, values: np.ndarray) -> dict[str, float | None] | None:
        """`values` has all ranks' `own_values`. Call it on all ranks."""
        if values[0].any():
            self._names = sorted(set(self._names).union(*self._ranks.gather_objects(list(self._sums))))
            values = self._ranks.gather_array(self.own_values())
        if not self._names:
            return None
        with np.errstate(invalid="ignore"):
            pairs = zip(self._names, values[1:].sum(axis=1).reshape(-1, 2).tolist(), strict=True)
        return {
            name: total / weight if math.isfinite(total) else None
            for name, (total, weight) in pairs
            if weight
        }

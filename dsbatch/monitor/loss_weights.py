"""Loss weights that make every token of a step count equally, however its micro-batches are formed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from dsbatch.data.packing import packed, unpacked
from dsbatch.errors import SettingError
from dsbatch.monitor.backend import SteppingBackend


def weighted_loss(loss: torch.Tensor, weight: float) -> torch.Tensor:
    return loss.float() * weight if weight else loss.float().nan_to_num() * 0


class LossWeights:
    def __init__(self, weight_fn: Callable[[Any], Any], backend: SteppingBackend) -> None:
        self._weight_fn, self._ranks, self._takes_data = weight_fn, backend.ranks, backend.takes_data
        self._stage = backend.position.stage
        self._placeholder: Any = None

    def weighted_batches(
        self, batches: Iterator[Any], sample_weights: Sequence[float]
    ) -> tuple[list[Any], list[float]]:
        """The micro-batches, and the factor on each one's mean loss. Call it on all ranks.

        A micro-batch whose weight in `sample_weights` is 0 is a placeholder, and adds nothing to the loss.
        """
        made = list(batches) if self._takes_data else []
        amounts = [float(self._weight_fn(batch)) for batch in made]
        is_valid = all(0 <= amount < math.inf for amount in amounts)
        # The mean loss of a batch with no tokens is 0 / 0, which no factor can fix, so another batch runs in
        # its place at weight 0.
        self._placeholder = next(
            (b for b, amount in zip(made, amounts, strict=True) if amount), self._placeholder
        )
        counted = [amount * bool(weight) for amount, weight in zip(amounts, sample_weights, strict=False)]
        own = sum(counted), self._takes_data, is_valid, self._placeholder is not None, self._stage
        totals, takers, valid, havers, stages = self._ranks.gather(own)
        if not all(valid):
            raise SettingError(
                "weight_fn returned a negative or non-finite number. "
                "It must count a batch's tokens or samples."
            )
        if any(havers) and havers != takers:
            self._borrow_placeholder(havers, stages)
        if self._placeholder is not None:
            made = [
                batch if amount else self._placeholder for batch, amount in zip(made, amounts, strict=True)
            ]
        mean = sum(totals) / sum(takers) / len(sample_weights)
        return made, [amount / mean if amount else 0.0 for amount in counted or [0.0] * len(sample_weights)]

    def _borrow_placeholder(self, havers: list[float], stages: list[float]) -> None:
        """Give the ranks that have not yet had a batch with tokens one from another rank of their stage."""
        lender = next((rank for rank, has in enumerate(havers) if has and stages[rank] == self._stage), None)
        lent = self._ranks.gather_objects(packed([self._placeholder]) if lender == self._ranks.rank else b"")
        if self._placeholder is None and lender is not None:
            [self._placeholder] = unpacked(lent[lender])

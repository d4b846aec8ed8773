"""Weights for the losses of a step's micro-batches, so that each token counts alike in any grouping."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError


class LossWeights:
    def __init__(self, weight_fn: Callable[[Any], Any], ranks: RankGroup, *, takes_data: bool) -> None:
        """`takes_data` is false on the middle stages of a pipeline."""
        self._weight_fn, self._ranks, self._takes_data = weight_fn, ranks, takes_data
        self._stand_in: Any = None

    def weigh(self, batches: Iterator[Any], sample_weights: Sequence[float]) -> tuple[list[Any], list[float]]:
        """The micro-batches, and the factors on their mean losses. Call it on all ranks.

        A micro-batch whose weight in `sample_weights` is 0 is a stand-in, and counts for nothing.
        """
        made = list(batches) if self._takes_data else []
        amounts = [float(self._weight_fn(batch)) for batch in made]
        is_valid = all(0 <= amount < math.inf for amount in amounts)
        # The mean loss of a batch with no tokens is 0 / 0, which no factor can fix, so another runs instead.
        self._stand_in = next((b for b, amount in zip(made, amounts, strict=True) if amount), self._stand_in)
        if self._stand_in is not None:
            made = [batch if amount else self._stand_in for batch, amount in zip(made, amounts, strict=True)]
        counted = [amount * bool(weight) for amount, weight in zip(amounts, sample_weights, strict=False)]

        totals, takers, valid = self._ranks.gather([sum(counted), self._takes_data, is_valid])
        if not all(valid):
            raise SettingError(
                "weight_fn gave a negative number, or none. It must count a batch's tokens or samples."
            )
        mean = sum(totals) / sum(takers) / len(sample_weights)
        return made, [amount / mean if amount else 0.0 for amount in counted or [0.0] * len(sample_weights)]

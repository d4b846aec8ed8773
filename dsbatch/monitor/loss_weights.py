"""Loss weights that make every token of a step count equally, however its micro-batches are formed."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError


class LossWeights:
    def __init__(self, weight_fn: Callable[[Any], Any], ranks: RankGroup, *, takes_data: bool) -> None:
        """`takes_data` is false on the middle stages of a pipeline."""
        self._weight_fn, self._ranks, self._takes_data = weight_fn, ranks, takes_data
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
        if self._placeholder is not None:
            made = [
                batch if amount else self._placeholder for batch, amount in zip(made, amounts, strict=True)
            ]
        counted = [amount * bool(weight) for amount, weight in zip(amounts, sample_weights, strict=False)]

        totals, takers, valid = self._ranks.gather([sum(counted), self._takes_data, is_valid])
        if not all(valid):
            raise SettingError(
                "weight_fn returned a negative or non-finite number. "
                "It must count a batch's tokens or samples."
            )
        mean = sum(totals) / sum(takers) / len(sample_weights)
        return made, [amount / mean if amount else 0.0 for amount in counted or [0.0] * len(sample_weights)]

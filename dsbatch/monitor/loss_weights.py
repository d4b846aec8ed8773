"""Weights for a step's micro-batches, so that each token counts alike however they are dealt."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dsbatch.data.sampling import MicroBatch
from dsbatch.device.collectives import gather
from dsbatch.errors import SettingError


class LossWeights:
    def __init__(self, weight_fn: Callable[[Any], Any], *, takes_data: bool) -> None:
        self._weight_fn, self._takes_data = weight_fn, takes_data
        self._stand_in: Any = None

    def weigh(self, batches: Iterator[Any], shares: Sequence[MicroBatch]) -> tuple[list[Any], list[float]]:
        """The batches, and the factors on their mean losses. Call it on all ranks."""
        made = list(batches) if self._takes_data else []
        amounts = [float(self._weight_fn(batch)) for batch in made]
        is_sound = all(0 <= amount < math.inf for amount in amounts)
        # The loss of a batch that weighs nothing is 0 / 0, which no factor mends: another runs instead.
        self._stand_in = next((b for b, amount in zip(made, amounts, strict=True) if amount), self._stand_in)
        if self._stand_in is not None:
            made = [batch if amount else self._stand_in for batch, amount in zip(made, amounts, strict=True)]
        counted = [amount * bool(share.weight) for amount, share in zip(amounts, shares, strict=False)]

        totals, takers, sound = gather([sum(counted), self._takes_data, is_sound])
        if not all(sound):
            raise SettingError(
                "weight_fn gave a negative number, or none. It must count a batch's tokens or samples."
            )
        mean = sum(totals) / sum(takers) / len(shares)
        return made, [amount / mean if amount else 0.0 for amount in counted or [0.0] * len(shares)]

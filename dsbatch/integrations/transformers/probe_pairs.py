"""Choosing the samples whose losses are compared alone and in pairs."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.samples import StepSamples

_CONTRAST = 1.25
"""Two lengths must differ by this ratio to show what padding does."""


class _Traits(NamedTuple):
    length: float
    targets: int
    shifted_targets: int
    """Those after the first position, which a causal model predicts."""


class ProbePairs:
    """Three pairs of this rank's samples that differ as much as possible. A lone sample pairs with itself."""

    def __init__(
        self, loaded: Sequence[LoadedBatch], samples: StepSamples, allowed: np.ndarray | None = None
    ) -> None:
        """`allowed` says for each sample if it may be chosen."""
        targets = (each for batch in loaded for each in batch.targets)
        traits = [_Traits(length, *each) for length, each in zip(samples.lengths, targets, strict=True)]
        shapes = np.repeat(samples.shapes, [batch.count for batch in loaded])
        allowed = np.ones(len(shapes), bool) if allowed is None else allowed
        candidates = np.flatnonzero(allowed & (shapes == shapes[allowed.argmax()])).tolist()
        self.has_targets = any(traits[each].targets for each in candidates)
        self.pairs = _telling_pairs(traits, candidates)
        both = [(traits[one], traits[other]) for one, other in self.pairs]
        self.contrasts = [
            any(max(a.length, b.length) >= _CONTRAST * max(1, min(a.length, b.length)) for a, b in both),
            any(a.targets * b.shifted_targets != b.targets * a.shifted_targets for a, b in both),
        ]
        """Whether any pair differs in length, and between the two means over tokens."""


def _telling_pairs(traits: Sequence[_Traits], candidates: Sequence[int]) -> list[tuple[int, int]]:
    """The longest samples are left out where the others will do, as two of them may not fit in memory."""
    usable = [each for each in candidates if traits[each].shifted_targets]
    usable = sorted(
        usable or [each for each in candidates if traits[each].targets] or candidates, key=traits.__getitem__
    )
    short = usable[: max(2, len(usable) * 3 // 4)]
    long_enough = _CONTRAST * traits[short[0]].length
    if traits[short[-1]].length < long_enough:
        short += [each for each in usable if traits[each].length >= long_enough][:1]
    by_targets = sorted(short, key=lambda each: traits[each].targets)
    middle = (len(short) - 1) // 3
    # Only a sample whose first position is a target tells the two means over tokens apart.
    third = next(
        (each for each in usable if traits[each].targets > traits[each].shifted_targets), short[middle]
    )
    partner = short[-1 - middle] if short[-1 - middle] != third else short[0]
    return [(short[0], short[-1]), (by_targets[0], by_targets[-1]), (third, partner)]

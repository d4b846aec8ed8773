"""Telling how a loss combines its samples, from its values for some samples alone and in pairs."""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

import numpy as np

_CONTRAST = 1.25
"""Two lengths, or two counts of targets, must differ by this ratio to tell the kinds apart."""
_CLEARLY_BETTER = 0.25
"""A later kind is preferred if its squared error is below this fraction of an earlier one's."""


class LossKind(Enum):
    SUM = "a sum, divided by the same count for all micro-batches of a step"
    SAMPLE_MEAN = "a mean over samples"
    SHIFTED_TOKEN_MEAN = "a mean over one micro-batch's predicted tokens"
    TOKEN_MEAN = "a mean over one micro-batch's tokens"


TOKEN_MEANS = LossKind.TOKEN_MEAN, LossKind.SHIFTED_TOKEN_MEAN


class Traits(NamedTuple):
    """What a sample's weight in a loss may depend on."""

    length: float
    targets: int
    shifted_targets: int
    """Those after the first position, which a causal model predicts."""
    label: float

    @property
    def starts_with_a_target(self) -> bool:
        return self.targets > self.shifted_targets

    def amount(self, kind: LossKind) -> int:
        """How much the sample counts in a mean of that kind."""
        return {LossKind.TOKEN_MEAN: self.targets, LossKind.SHIFTED_TOKEN_MEAN: self.shifted_targets}.get(
            kind, 1
        )


def telling_pairs(samples: Sequence[Traits], candidates: Sequence[int]) -> list[tuple[int, int]]:
    """Three pairs of `candidates` that differ as much as possible, or none if there are too few.

    The longest samples are left out, as two of them may not fit in memory.
    """
    usable = sorted((each for each in candidates if samples[each].targets), key=samples.__getitem__)
    if len(usable) < 2:
        return []
    short = usable[: max(2, len(usable) * 3 // 4)]
    by_labels = sorted(short, key=lambda each: samples[each][1:])
    middle = (len(short) - 1) // 3
    # Only a sample whose first position is a target tells the two means over tokens apart.
    third = next((each for each in usable if samples[each].starts_with_a_target), short[middle])
    partner = short[-1 - middle] if short[-1 - middle] != third else short[0]
    return [(short[0], short[-1]), (by_labels[0], by_labels[-1]), (third, partner)]


def contrasts(samples: Sequence[Traits], pairs: Sequence[tuple[int, int]]) -> list[bool]:
    """Whether any pair differs in length, in targets, in its label, and between the two means over tokens."""
    both = [(samples[one], samples[other]) for one, other in pairs]
    return [
        any(max(a.length, b.length) >= _CONTRAST * max(1, min(a.length, b.length)) for a, b in both),
        any(max(a.targets, b.targets) >= _CONTRAST * min(a.targets, b.targets) for a, b in both),
        any(a.label != b.label for a, b in both),
        any(a.targets * b.shifted_targets != b.targets * a.shifted_targets for a, b in both),
    ]


def squared_errors(pairs: Sequence[tuple[Traits, Traits]], losses: np.ndarray) -> list[float]:
    """For `kind_that_fits`: each kind's error, and the size and the spread of the losses, all squared.

    `losses` has a row for each pair: the loss of one sample, of the other, and of both.
    """
    alone, both = losses[:, :2], losses[:, 2]
    errors = []
    for kind in LossKind:
        amounts = np.array([[each.amount(kind) for each in pair] for pair in pairs], float)
        weights = 1 if kind is LossKind.SUM else amounts / amounts.sum(axis=1, keepdims=True).clip(1)
        errors.append((alone * weights).sum(axis=1) - both)
    return [float(np.square(each).sum()) for each in (*errors, both, alone[:, 0] - alone[:, 1])]


def kind_that_fits(squares: Sequence[float], of_size: float, of_spread: float) -> LossKind | None:
    """`squares` are `squared_errors`, summed over the ranks. None if no kind explains the losses.

    The error that rounding may cause is `of_size` of the losses, or `of_spread` of their differences.
    """
    *errors, size, spread = squares
    best, least = LossKind.SUM, errors[0]
    for kind, error in zip(LossKind, errors, strict=True):
        if error < _CLEARLY_BETTER * least:
            best, least = kind, error
    return best if least <= max(of_size**2 * size, of_spread**2 * spread) else None

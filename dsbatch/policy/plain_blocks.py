"""The pure choice of how many checkpointed blocks keep their activations, together with the micro-batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dsbatch.policy.headroom import HEADROOM_TO_SWITCH
from dsbatch.policy.memory_model import RankMemoryModel

_PASSES = 3
"""The time of forward and backward, in forward passes. Recomputation adds up to one."""
_LEAST_GAIN = 0.01


class BlockChoice(NamedTuple):
    micro_batch: int
    plain: np.ndarray
    """By rank, the blocks that are not recomputed."""


def most_plain_blocks(
    sample_bytes: Sequence[float], plain: int, model: RankMemoryModel, micro_batch: int, budget: int
) -> int:
    """The most that one rank has room for, and at least the `plain` ones that `model` was measured with.

    `sample_bytes` has each block's activations for one sample, in the order in which they become plain.
    """
    if not any(sample_bytes):  # The allocator does not tell.
        return plain
    samples = min(micro_batch * model.in_flight, model.per_rank)
    peaks = model.peak_bytes(micro_batch) + samples * np.cumsum(sample_bytes[plain:])
    needs = peaks + HEADROOM_TO_SWITCH * (peaks - model.resting_bytes)
    return plain + int((needs <= budget).sum())


def fastest_choice(
    current: BlockChoice, seconds: dict[int, float], fitting: Sequence[BlockChoice], blocks: np.ndarray
) -> BlockChoice | None:
    """The one of `fitting` that is expected to be fastest, or None if none would beat `current`.

    `seconds` has the step times by micro-batch, with the current plain blocks. `blocks` is by rank.
    """

    def expected_seconds(choice: BlockChoice) -> float:
        before, after = (_PASSES + 1 - each.plain.sum() / blocks.sum() for each in (current, choice))
        return float(seconds[choice.micro_batch] * after / before)

    rivals = [choice for choice in fitting if (choice.plain != current.plain).any()]
    best = min(rivals, key=expected_seconds, default=current)
    return best if expected_seconds(best) < (1 - _LEAST_GAIN) * expected_seconds(current) else None

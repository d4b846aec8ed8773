"""Which samples a step takes, and how they are sharded over micro-batches and data-parallel ranks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class MicroBatch:
    """One rank's micro-batch."""

    indices: list[int]
    weight: float
    """The factor on its mean loss that makes all samples of the step count equally; 0 for a placeholder."""


def epoch_order(length: int, seed: int, epoch: int) -> np.ndarray:
    """Every index once, in an order that depends on the seed and the epoch alone."""
    # Unlike numpy's newer generators, RandomState gives the same stream in every release.
    return np.random.RandomState([seed, epoch]).permutation(length)


def shard(indices: Sequence[int], micro_batch: int, ranks: int, rank: int) -> list[MicroBatch]:
    """The micro-batches of data-parallel rank `rank` in a step over `indices`.

    All ranks get the same number of micro-batches, as they must run the same collectives. A short step is
    spread evenly, and a rank left with no samples runs a placeholder at weight 0. With 10 samples,
    micro-batch 4 and 2 ranks:

        rank 0:  0 1 2   6 7
        rank 1:  3 4 5   8 9
    """
    count = ranks * -(-len(indices) // (micro_batch * ranks))
    size, larger = divmod(len(indices), count)
    micro_batches = []
    for number in range(rank, count, ranks):
        start = number * size + min(number, larger)
        own = list(map(int, indices[start : start + size + (number < larger)]))
        micro_batches.append(MicroBatch(own or [int(indices[0])], len(own) * count / len(indices)))
    return micro_batches


def shard_unevenly(most_samples: np.ndarray, ranks: int, rank: int) -> list[MicroBatch]:
    """As `shard` over all indices, with no micro-batch above the `most_samples` of any of its samples.

    The weights only tell the placeholders.
    """
    micro_batches = []
    start = 0
    while start < len(most_samples):
        size = int(most_samples[start])
        while size > most_samples[start : start + size * ranks].min():
            size -= 1
        micro_batches += shard(range(len(most_samples))[start : start + size * ranks], size, ranks, rank)
        start += size * ranks
    return micro_batches


def shard_in_groups(
    indices: Sequence[int], micro_batch: int, ranks: int, rank: int, group: int
) -> list[MicroBatch]:
    """As `shard`, but a rank gets the same groups of samples, in the same order, at any micro-batch."""
    block = group * -(-len(indices) // (group * ranks))
    own, count = indices[rank * block :][:block], -(-block // micro_batch)
    parts = (list(map(int, own[number * micro_batch :][:micro_batch])) for number in range(count))
    return [MicroBatch(part or [int(indices[0])], len(part) * count * ranks / len(indices)) for part in parts]

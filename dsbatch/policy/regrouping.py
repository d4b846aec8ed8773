"""Cutting a step's samples into micro-batches of similar lengths, balanced over the data-parallel ranks.

The samples are sorted by length, and each micro-batch is a run of them. The ranks' first micro-batches form
a slot, their second ones the next, and so on. ZeRO's collectives make a slot as slow as its costliest
micro-batch, so a shortest-path search finds the slots with the least total cost. With two ranks:

    lengths   90 | 44 41 | 20 19 17 16 | 9 9 8 7 7 5 4 2
    rank       0     1          0               1
    slot       0     0          1               1
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dsbatch.policy.shape_model import Load, packed_load

_MAX_LANES = 4
"""The most runs in a slot. With more ranks, several share a run, and take its samples in turn."""
_PLACEHOLDER_COST = 1e12
_SIZES = np.array(sorted({step << shift for step in range(1, 8) for shift in range(20)}))
"""The sample counts to choose from, four to a doubling: kernels may be tuned or compiled for each shape."""


@dataclass(frozen=True)
class Grouping:
    order: np.ndarray
    """The positions of the step's samples. Each run of them goes from the longest to the shortest."""
    lengths: np.ndarray
    """In that order."""
    width: int
    """The ranks that share a run."""
    slots: list[list[range]]
    """For each slot and lane, its run of `order`. A run may be empty."""
    is_packed: bool = False
    """True if the micro-batches run without padding. The width is then 1."""
    stand_ins: Sequence[int] = ()
    """By slot, the position of the sample that a rank with none runs at weight 0, if it cannot be any."""

    @staticmethod
    def joined(parts: Sequence[tuple[np.ndarray, "Grouping"]]) -> "Grouping":
        """One after the other. Each part has the positions of its samples in the step, and their grouping."""
        slots: list[list[range]] = []
        stand_ins: list[int] = []
        start = 0
        for positions, part in parts:
            slots += ([range(start + run.start, start + run.stop) for run in slot] for slot in part.slots)
            stand_ins += [int(positions[part.order[part.lengths.argmin()]])] * len(part.slots)
            start += len(positions)
        order = np.concatenate([positions[part.order] for positions, part in parts])
        lengths = np.concatenate([part.lengths for _, part in parts])
        return replace(parts[0][1], order=order, lengths=lengths, slots=slots, stand_ins=stand_ins)

    def micro_batches(self, rank: int) -> list[list[int]]:
        """The positions of that data-parallel rank's samples. It has a list, maybe empty, for each slot."""
        lane, turn = divmod(rank, self.width)
        return [self.order[slot[lane][turn :: self.width]].tolist() for slot in self.slots]

    def owners(self) -> np.ndarray:
        """The data-parallel rank of the sample at each position."""
        runs = [(lane, run) for slot in self.slots for lane, run in enumerate(slot)]
        lanes = np.repeat([lane for lane, _ in runs], [len(run) for _, run in runs])
        starts = np.repeat([run.start for _, run in runs], [len(run) for _, run in runs])
        owners = np.empty_like(self.order)
        owners[self.order] = lanes * self.width + (np.arange(len(lanes)) - starts) % self.width
        return owners

    def ranks_with_placeholders(self) -> set[int]:
        runs = ((lane, run) for slot in self.slots for lane, run in enumerate(slot))
        return {lane * self.width + turn for lane, run in runs for turn in range(len(run), self.width)}

    def loads(self) -> list[list[Load]]:
        """For each lane, the micro-batches of its fullest rank. A placeholder is the shortest sample."""
        return [[self._load_of(run) for run in lane] for lane in zip(*self.slots, strict=True)]

    @property
    def most_samples(self) -> int:
        return max(-(-len(run) // self.width) for slot in self.slots for run in slot)

    @property
    def padded_tokens(self) -> int:
        """Over all ranks, without placeholders."""
        if self.is_packed:
            return int(self.lengths.sum())
        runs = (run for slot in self.slots for run in slot)
        return sum(
            int(self.lengths[run[: self.width]][np.arange(len(run)) % self.width].sum())
            for run in runs
            if run
        )

    def _load_of(self, run: range) -> Load:
        if self.is_packed:
            return packed_load(self.lengths[run.start : run.stop] if run else self.lengths.min(keepdims=True))
        length = int(self.lengths[run[0] if run else -1])
        return Load(max(1, -(-len(run) // self.width)) * length, length)


@dataclass(frozen=True)
class GroupingRules:
    """What a loss or a loader forbids. By default, any samples may share a micro-batch on any rank."""

    same_sizes: bool = False
    """True if the micro-batches of a slot must have equally many samples, as far as the samples divide."""
    pools: Sequence[Sequence[range]] = ()
    """Positions by pool and rank. If there are any, a sample stays on its rank and in its pool."""
    may_split: bool = True
    """False if each pool must be one micro-batch."""
    is_final: bool = False
    """True if no other grouping may be tried after an OOM."""
    has_image: np.ndarray | None = field(default=None, compare=False)
    """By position. If it is given, a slot has only samples with images, or only samples without."""


NO_RULES = GroupingRules()


def regroup(
    lengths: np.ndarray,
    most_samples: np.ndarray,
    ranks: int,
    overhead_tokens: float,
    attention_length: float = math.inf,
    rules: GroupingRules = NO_RULES,
) -> Grouping:
    """Group the samples for that many data-parallel ranks.

    Args:
        most_samples: for each sample, how many a micro-batch may have if that sample is its longest.
        overhead_tokens: what a micro-batch costs besides its padded tokens. More gives fewer, fuller ones.
        attention_length: the length at which attention takes as long as all the rest.
    """
    if rules.pools:
        return _split_pools(lengths, most_samples, overhead_tokens, attention_length, rules)
    order = np.argsort(-lengths, kind="stable")
    lanes = 1 if rules.same_sizes else max(count for count in range(1, _MAX_LANES + 1) if ranks % count == 0)
    width = ranks // lanes
    # A row is one sample for each rank of a lane.
    rows = order[::width]
    row_costs = lengths[rows] * (1 + lengths[rows] / attention_length)
    bounds, costs = _possible_slots(row_costs, most_samples[rows].clip(1, len(rows)).astype(int), lanes)
    least, choices = np.zeros(len(rows) + 1), [0] * len(rows)
    for row in reversed(range(len(rows))):
        totals = costs[row] + least[bounds[row, :, -1]]
        choices[row] = choice = int(totals.argmin())
        least[row] = totals[choice] + overhead_tokens
    slots, row = [], 0
    while row < len(rows):
        edges = np.minimum(bounds[row, choices[row]] * width, len(order)).tolist()
        slots.append(list(map(range, edges, edges[1:])))
        row = bounds[row, choices[row], -1]
    return Grouping(order, lengths[order], width, slots)


def _split_pools(
    lengths: np.ndarray,
    most_samples: np.ndarray,
    overhead_tokens: float,
    attention_length: float,
    rules: GroupingRules,
) -> Grouping:
    """All ranks cut a pool at the same places, as if each had the longest of their n-th longest samples."""
    order: list[int] = []
    slots = []
    for pool in rules.pools:
        by_rank = [own.start + np.argsort(-lengths[own.start : own.stop], kind="stable") for own in pool]
        runs = [range(count := max(map(len, pool)))]
        if rules.may_split:
            longest, most = np.zeros(count), np.full(count, math.inf)
            for own in by_rank:
                longest[: len(own)] = np.maximum(longest[: len(own)], lengths[own])
                most[: len(own)] = np.minimum(most[: len(own)], most_samples[own])
            runs = [run for [run] in regroup(longest, most, 1, overhead_tokens, attention_length).slots]
        for run in runs:
            edges = [len(order)]
            for own in by_rank:
                order += own[run.start : run.stop].tolist()
                edges.append(len(order))
            slots.append(list(map(range, edges, edges[1:])))
    return Grouping(np.array(order), lengths[order], 1, slots)


def _possible_slots(row_costs: np.ndarray, most: np.ndarray, lanes: int) -> tuple[np.ndarray, np.ndarray]:
    """By first row and by size of the first run: the rows at which a slot's runs begin and end, and its cost.

    Each later run is as large as it can be without costing more than the first.
    """
    count = len(row_costs)
    sizes = _SIZES[: np.searchsorted(_SIZES, most.max()) + 1]
    allowed_cost = row_costs[:, None] * sizes
    start = np.arange(count)[:, None].repeat(len(sizes), axis=1)
    bounds, costs, placeholders = [start], np.zeros(start.shape), np.zeros(start.shape)
    for later_lanes in reversed(range(lanes)):
        row, left = start.clip(max=count - 1), count - start
        wanted = np.minimum(allowed_cost / row_costs[row] + 1e-6, most[row])
        size = _SIZES[np.searchsorted(_SIZES, wanted, side="right").clip(1) - 1]
        rest = np.maximum(left - later_lanes, left > 0)
        size = np.where(wanted >= rest, rest, size)
        costs, placeholders = np.maximum(costs, size * row_costs[row]), placeholders + (size == 0)
        bounds.append(start := start + size)
    return np.stack(bounds, axis=-1), costs + _PLACEHOLDER_COST * placeholders

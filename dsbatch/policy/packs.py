"""Grouping a step's samples for micro-batches that run without padding, balanced by their real tokens."""

import heapq
import math
from collections.abc import Callable, Sequence

import numpy as np

from dsbatch.policy.regrouping import Grouping
from dsbatch.policy.shape_model import Load, packed_load

_Packs = list[list[list[int]]]
"""Positions by slot and rank."""


def pack(
    lengths: np.ndarray,
    fits: Callable[[Load, int], bool],
    most_tokens: float,
    ranks: int,
    attention_length: float = math.inf,
    *,
    same_sizes: bool = False,
) -> Grouping:
    """About the fewest slots in which each micro-batch is a lone sample, or `fits(load, samples)`.

    No micro-batch of more than `most_tokens` fits. The last two arguments are as for `regroup`.
    """
    costs = lengths * (1 + lengths / attention_length)
    order = np.argsort(-lengths, kind="stable").tolist()
    by_rank = _in_rows(order, costs, ranks) if same_sizes else _spread(order, costs, ranks)
    most_slots = max(map(len, by_rank))
    most_tokens = max(1, most_tokens)
    tokens = max(np.minimum(lengths[own], most_tokens).sum() for own in by_rank)
    count = min(most_slots, max(1, math.ceil(tokens / most_tokens)))
    while True:
        slots = _slots_of(by_rank, costs, count, same_sizes)
        several = (run for slot in slots for run in slot if len(run) > 1)
        if count == most_slots or all(fits(packed_load(lengths[run]), len(run)) for run in several):
            return _as_grouping(slots, lengths)
        count = min(most_slots, count + 1 + count // 8)


def _spread(items: Sequence[int], costs: np.ndarray, count: int) -> list[list[int]]:
    """Each item, from the costliest on, goes to the bin with the least cost so far."""
    bins: list[list[int]] = [[] for _ in range(count)]
    totals = [(0.0, number) for number in range(count)]
    for item in items:
        total, number = totals[0]
        bins[number].append(item)
        heapq.heapreplace(totals, (total + costs[item], number))
    return bins


def _in_rows(order: Sequence[int], costs: np.ndarray, ranks: int) -> list[list[int]]:
    """As `_spread`, but each rank gets one of every `ranks` samples."""
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    totals = np.zeros(ranks)
    for first in range(0, len(order), ranks):
        for position, rank in zip(order[first : first + ranks], totals.argsort(kind="stable"), strict=False):
            by_rank[rank].append(position)
            totals[rank] += costs[position]
    return by_rank


def _slots_of(by_rank: list[list[int]], costs: np.ndarray, count: int, same_sizes: bool) -> _Packs:
    if not same_sizes:
        return [list(slot) for slot in zip(*(_spread(own, costs, count) for own in by_rank), strict=True)]
    fullest = max(by_rank, key=len)
    rows_by_slot = _spread(range(len(fullest)), costs[fullest], count)
    return [[[own[row] for row in rows if row < len(own)] for own in by_rank] for rows in rows_by_slot]


def _as_grouping(slots: _Packs, lengths: np.ndarray) -> Grouping:
    order: list[int] = []
    ranges: list[list[range]] = []
    for slot in slots:
        ranges.append([])
        for run in slot:
            ranges[-1].append(range(len(order), len(order) + len(run)))
            order += run
    return Grouping(np.array(order), lengths[order], 1, ranges, is_packed=True)

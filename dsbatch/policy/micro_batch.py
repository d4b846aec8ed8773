"""The monitor's decision before each step. Pure: ranks with the same facts decide the same."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dsbatch.errors import DsbatchError
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.speed_search import SpeedSearch
from dsbatch.units import MIB, format_bytes

# Room to spare, as a share of the varying part of a peak. Moving to a size takes more than
# staying at it, so that a size near the budget is not entered and left in turn.
_MARGIN_TO_ENTER = 0.20
_MARGIN_TO_STAY = 0.08
_NOISE = 0.01


class OutOfBudgetError(DsbatchError):
    """Even the smallest micro-batch does not fit."""


@dataclass(frozen=True)
class Decision:
    micro_batch: int
    search: SpeedSearch
    reason: str = ""
    """`memory`, `trial` or `speed`, where the micro-batch changes."""
    message: str = ""


def decide(
    current: int,
    sizes: Sequence[int],
    ranks: Sequence[RankMemoryModel],
    budgets: Sequence[int],
    search: SpeedSearch,
) -> Decision:
    """The micro-batch of the next step, from `sizes`: the fastest that fits, or a trial to find it."""
    fitting = _fitting(current, sizes, ranks, budgets) or _last_resort(current, sizes, ranks, budgets)
    if search.ceiling is not None:
        if current in fitting and fitting[-1] <= search.ceiling:
            return Decision(current, search)
        search = replace(search, steps=0, ceiling=None, span=SpeedSearch.span)

    if current not in fitting:
        search = replace(search, lost=max(current, search.lost))
    chosen = trial = search.next_trial(current, fitting)
    if chosen is None:
        chosen = search.fastest(fitting)
        assert chosen is not None
        search = replace(search, ceiling=fitting[-1], lost=0)
    if chosen == current:
        return Decision(current, search)
    if current not in fitting:
        return Decision(chosen, search, "memory", _shortfall(current, ranks, budgets))
    if trial:
        why = (
            f"is predicted at {search.expected[chosen]:.3g} s a step"
            if search.guides(fitting)
            else "fits the budget"
        )
        return Decision(chosen, search, "trial", f"micro-batch {chosen} {why}; timing it")
    timed = [size for size in (chosen, current) if size in search.seconds]
    times = " against ".join(f"{search.time(size):.3g} s a step at {size}" for size in timed)
    return Decision(chosen, search, "speed", f"the fastest that fits: {times}")


def fits(micro_batch: int, ranks: Sequence[RankMemoryModel], budgets: Sequence[int]) -> bool:
    return all(rank.peak_bytes(micro_batch) <= budget for rank, budget in zip(ranks, budgets, strict=True))


def held_by_hand(search: SpeedSearch) -> SpeedSearch:
    """A search that stays ended for as long as the size fits."""
    return replace(search, ceiling=math.inf)


def _need(micro_batch: int, smallest: int, rank: RankMemoryModel, share: float) -> float:
    """The peak, and room to spare."""
    peak = rank.peak_bytes(micro_batch)
    margin = share * rank.varying_bytes(micro_batch) + _NOISE * peak
    # Where weights and optimizer set the peak, a smaller size would be slower and no safer.
    to_be_saved = peak * (1 - _NOISE) - rank.peak_bytes(smallest)
    return peak + max(0.0, min(margin, to_be_saved))


def _fitting(
    current: int, sizes: Sequence[int], ranks: Sequence[RankMemoryModel], budgets: Sequence[int]
) -> list[int]:
    # Without a profile, a prediction is trusted to twice the largest size measured, or to the next size.
    largest = max(ranks[0].peaks)
    reach = max(2 * largest, min((size for size in sizes if size > largest), default=0), *ranks[0].expected)
    return [
        size
        for size in sorted({*sizes, current})
        if (size <= reach or size == current)
        and all(
            _need(size, sizes[0], rank, _MARGIN_TO_STAY if size == current else _MARGIN_TO_ENTER) <= budget
            for rank, budget in zip(ranks, budgets, strict=True)
        )
    ]


def _last_resort(
    current: int, sizes: Sequence[int], ranks: Sequence[RankMemoryModel], budgets: Sequence[int]
) -> list[int]:
    """With no size predicted to fit, the smallest, unless that is known not to."""
    smallest = min(sizes[0], current)
    pairs = list(zip(ranks, budgets, strict=True))
    if any(rank.floor_bytes(smallest) > budget for rank, budget in pairs):
        number = _tightest(smallest, ranks, budgets)
        rank = ranks[number]
        known = "measured" if smallest in rank.peaks and smallest != rank.provisional else "predicted"
        enough = math.ceil(max(each.peak_bytes(smallest) for each in ranks) * 1.05 / MIB)
        raise OutOfBudgetError(
            f"Even the smallest micro-batch, {smallest}, does not fit: rank {number} needs "
            f"{format_bytes(rank.peak_bytes(smallest))} ({known}), and its budget is "
            f'{format_bytes(budgets[number])}. Give each rank "{enough}MiB" or more, or use more stages.'
        )
    return [smallest]


def _tightest(micro_batch: int, ranks: Sequence[RankMemoryModel], budgets: Sequence[int]) -> int:
    return max(range(len(ranks)), key=lambda number: ranks[number].peak_bytes(micro_batch) - budgets[number])


def _shortfall(current: int, ranks: Sequence[RankMemoryModel], budgets: Sequence[int]) -> str:
    number = _tightest(current, ranks, budgets)
    peak, budget = ranks[number].peak_bytes(current), budgets[number]
    relation = "over" if peak > budget else "too near"
    return f"rank {number} needs {format_bytes(peak)}, {relation} its budget of {format_bytes(budget)}"

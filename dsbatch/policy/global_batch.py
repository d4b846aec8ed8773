"""Which global batch to run: the smallest within 5% of the best throughput.

Each global batch has its own search for the micro-batch. Throughput rises with the global batch, so the
largest shows the best throughput, and bisection finds the smallest that comes near it. In `hold` mode there
is only one global batch. A global batch is identified here by its per-rank batch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError, decide, fits
from dsbatch.policy.speed_search import SpeedSearch
from dsbatch.records.pareto import NEARLY_AS_FAST


@dataclass(frozen=True)
class GlobalBatchState:
    """What has been measured at one global batch, and the micro-batch to run it at."""

    per_rank: int
    """Micro-batch × accumulation."""
    micro_batch: int
    ranks: Sequence[RankMemoryModel] = ()
    """Empty until the first step has been measured."""
    search: SpeedSearch = field(default_factory=SpeedSearch)

    def seeded_for(self, per_rank: int) -> "GlobalBatchState":
        """Seed the search at a new global batch from this one's measurements.

        The best micro-batch grows with the global batch, and at most in proportion to it.
        """
        low, high = sorted((self.micro_batch, self.micro_batch * per_rank / self.per_rank))
        search = SpeedSearch(span=(low * 0.7, high * 1.5)) if self.is_settled else SpeedSearch()
        ranks = [rank.with_per_rank_batch(per_rank) for rank in self.ranks]
        return GlobalBatchState(per_rank, self.micro_batch, ranks, search)

    @property
    def is_settled(self) -> bool:
        return self.search.ceiling is not None and self.micro_batch in self.search.seconds

    @property
    def throughput(self) -> float:
        return self.per_rank / self.search.time(self.micro_batch)


@dataclass(frozen=True)
class Move:
    """The state to run the next step in. If its sizes are new, `reason` and `message` say why."""

    to: GlobalBatchState
    reason: str = ""
    message: str = ""


def next_move(
    current: GlobalBatchState,
    candidates: Sequence[int],
    visited: Mapping[int, GlobalBatchState],
    choices: Callable[[int], Sequence[int]],
    budgets: Sequence[int],
) -> Move:
    """`candidates` are the per-rank batches to choose from, and `choices` gives the micro-batches of one."""

    def state_at(per_rank: int) -> GlobalBatchState | None:
        """None if no micro-batch fits there."""
        # Peaks come from the largest global batch so far, as a smaller one's would have to be extrapolated.
        largest = max([current, *visited.values()], key=lambda each: each.per_rank)
        state = visited.get(per_rank) or replace(
            current.seeded_for(per_rank), ranks=largest.seeded_for(per_rank).ranks
        )
        if not (sizes := choices(per_rank)):
            return None
        start = max((size for size in sizes if size <= state.micro_batch), default=sizes[0])
        try:
            decision = decide(start, sizes, state.ranks, budgets, state.search)
        except OutOfBudgetError:
            return None
        if not fits(decision.micro_batch, state.ranks, budgets):
            return None
        return replace(state, micro_batch=decision.micro_batch, search=decision.search)

    others = [per_rank for per_rank in candidates if per_rank != current.per_rank]
    try:
        own = decide(current.micro_batch, choices(current.per_rank), current.ranks, budgets, current.search)
    except OutOfBudgetError:
        smaller = (state_at(per_rank) for per_rank in reversed(others) if per_rank < current.per_rank)
        if fitting := next(filter(None, smaller), None):
            return Move(fitting, "memory", "no micro-batch of the larger global batch fits")
        raise
    current = replace(current, micro_batch=own.micro_batch, search=own.search)
    staying = Move(current, own.reason, own.message)
    if not others or not current.is_settled or own.search.ceiling == math.inf:
        return staying

    states = {state.per_rank: state for state in (current, *map(state_at, others)) if state}
    largest = max(states)
    speeds = {per_rank: state.throughput for per_rank, state in states.items() if state.is_settled}
    best = max(speeds.values())
    enough = min(per_rank for per_rank, speed in speeds.items() if speed >= NEARLY_AS_FAST * best)
    too_slow = max((per_rank for per_rank in speeds if per_rank < enough), default=0)
    between = sorted(per_rank for per_rank in states if too_slow < per_rank < enough)
    if largest not in speeds or between:
        trial = between[(len(between) - 1) // 2] if largest in speeds else largest
        return Move(states[trial], "trial", "timing another global batch")
    if enough == current.per_rank:
        return staying
    message = (
        f"the smallest global batch within 5% of the best throughput ({speeds[enough] / best:.0%} of it)"
    )
    return Move(states[enough], "speed", message)

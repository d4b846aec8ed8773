"""Which global batch to run: the smallest within 5% of the best throughput. Pure.

Each global batch is a rung, with its own search for the micro-batch. Throughput rises with the global
batch, so the top rung shows the best, and bisection finds the lowest that comes near it. In `hold` mode
there is one rung.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from dsbatch.planning.pareto import NEARLY_AS_FAST
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError, decide, fits
from dsbatch.policy.speed_search import SpeedSearch


@dataclass(frozen=True)
class GlobalBatchState:
    share: int
    """A rank's samples in a step."""
    micro_batch: int
    ranks: Sequence[RankMemoryModel] = ()
    search: SpeedSearch = field(default_factory=SpeedSearch)

    def at(self, share: int) -> "GlobalBatchState":
        """What this rung tells of another. The best micro-batch grows with the batch, at most as fast."""
        low, high = sorted((self.micro_batch, self.micro_batch * share / self.share))
        search = SpeedSearch(span=(low * 0.7, high * 1.5)) if self.is_settled else SpeedSearch()
        return GlobalBatchState(
            share, self.micro_batch, [rank.with_share(share) for rank in self.ranks], search
        )

    @property
    def is_settled(self) -> bool:
        return self.search.ceiling is not None and self.micro_batch in self.search.seconds

    @property
    def speed(self) -> float:
        return self.share / self.search.time(self.micro_batch)


@dataclass(frozen=True)
class Move:
    rung: GlobalBatchState
    reason: str = ""
    message: str = ""


def next_move(
    current: GlobalBatchState,
    ladder: Sequence[int],
    visited: Mapping[int, GlobalBatchState],
    choices: Callable[[int], Sequence[int]],
    budgets: Sequence[int],
) -> Move:
    """`choices` gives the micro-batches of a share."""

    def on(share: int) -> Move | None:
        # Peaks from the highest rung, as those of a lower one have to be guessed upwards.
        highest = max([current, *visited.values()], key=lambda rung: rung.share)
        rung = visited.get(share) or replace(current.at(share), ranks=highest.at(share).ranks)
        if not (sizes := choices(share)):
            return None
        start = max((size for size in sizes if size <= rung.micro_batch), default=sizes[0])
        try:
            decision = decide(start, sizes, rung.ranks, budgets, rung.search)
        except OutOfBudgetError:
            return None
        if not fits(decision.micro_batch, rung.ranks, budgets):
            return None
        return Move(replace(rung, micro_batch=decision.micro_batch, search=decision.search))

    others = [share for share in ladder if share != current.share]
    try:
        own = decide(current.micro_batch, choices(current.share), current.ranks, budgets, current.search)
    except OutOfBudgetError:
        if lower := next(
            filter(None, (on(share) for share in reversed(others) if share < current.share)), None
        ):
            return Move(lower.rung, "memory", "no micro-batch of the larger global batch fits")
        raise
    current = replace(current, micro_batch=own.micro_batch, search=own.search)
    here = Move(current, own.reason, own.message)
    if not others or not here.rung.is_settled or own.search.ceiling == math.inf:
        return here

    rungs = {move.rung.share: move.rung for move in (here, *map(on, others)) if move}
    shares = sorted(rungs)
    speeds = {share: rung.speed for share, rung in rungs.items() if rung.is_settled}
    best = max(speeds.values())
    enough = min(share for share, speed in speeds.items() if speed >= NEARLY_AS_FAST * best)
    too_slow = max((share for share in speeds if share < enough), default=0)
    between = [share for share in shares if too_slow < share < enough]
    if shares[-1] not in speeds or between:
        trial = between[(len(between) - 1) // 2] if shares[-1] in speeds else shares[-1]
        return Move(rungs[trial], "trial", "timing another global batch")
    if enough == current.share:
        return here
    message = (
        f"the smallest global batch within 5% of the best throughput ({speeds[enough] / best:.0%} of it)"
    )
    return Move(rungs[enough], "speed", message)

"""The step-time breakdown: where each rank's time in a step goes."""

from collections.abc import Iterable
from operator import add
from typing import NamedTuple

PARTS = ("data", "compute", "communication", "idle", "optimizer")
Breakdown = dict[str, list[float]]
"""Seconds by part and then by rank. Each rank's parts add up to the step time."""


class Timing(NamedTuple):
    """The seconds that one rank can measure. Its communication times include waiting for the other ranks."""

    data: float = 0
    compute: float = 0
    optimizer: float = 0
    collectives: float = 0
    quickest_to_previous: float = 0
    quickest_to_next: float = 0


class PipelinePosition(NamedTuple):
    stage: int = 0
    next_rank: int = -1
    """The rank of the next stage in this rank's pipeline, or -1 if there is none."""


class BreakdownSum:
    """A running mean of breakdowns. It restarts at a new world size, since a resume may change that."""

    def __init__(self) -> None:
        self.steps = self._world_size = 0
        self.ranks: list[int] = []
        """The ranks that all steps have figures for."""
        self._sums: Breakdown = {}

    @property
    def is_abridged(self) -> bool:
        return len(self.ranks) < self._world_size

    def add(
        self, breakdown: Breakdown | None, ranks: list[int] | None = None, size: int | None = None
    ) -> None:
        """`ranks` and the world `size` are those of an abridged step. A malformed breakdown is ignored."""
        if not breakdown or not (count := len(breakdown.get("data", ()))):
            return
        ranks = ranks or list(range(count))
        if len(ranks) != count or any(len(breakdown.get(part, ())) != count for part in PARTS):
            return
        if (size or count) != self._world_size:
            self.steps, self._world_size, self.ranks = 0, size or count, ranks
            self._sums = {part: [0.0] * count for part in PARTS}
        if ranks != self.ranks:
            common = sorted({*ranks} & {*self.ranks})
            if common != self.ranks:
                self._sums, self.ranks = _of_ranks(self._sums, self.ranks, common), common
            breakdown = _of_ranks(breakdown, ranks, common)
        self.steps += 1
        self._sums = {part: list(map(add, self._sums[part], breakdown[part])) for part in PARTS}

    def mean(self) -> Breakdown | None:
        if not self.ranks:
            return None
        return {part: [round(total / self.steps, 6) for total in row] for part, row in self._sums.items()}


def _of_ranks(breakdown: Breakdown, ranks: list[int], wanted: list[int]) -> Breakdown:
    index_of = {rank: index for index, rank in enumerate(ranks)}
    indices = [index_of[rank] for rank in wanted]
    return {part: list(map(breakdown[part].__getitem__, indices)) for part in PARTS}


def mean_breakdown(breakdowns: Iterable[Breakdown | None]) -> Breakdown | None:
    total = BreakdownSum()
    for breakdown in breakdowns:
        total.add(breakdown)
    return total.mean()


def fractions_of(breakdown: Breakdown) -> dict[str, float]:
    """Each part's fraction of the total time of all ranks."""
    total = sum(sum(breakdown[part]) for part in PARTS) or 1
    return {part: sum(breakdown[part]) / total for part in PARTS}

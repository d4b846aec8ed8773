"""Choose among the candidates of a memory estimate."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from dsbatch.fit.hugging_face.record import FitSummary
from dsbatch.fit.hugging_face.settings import MemorySettings
from dsbatch.records.candidates import Candidate
from dsbatch.records.pareto import front_of

MAX_MICRO_BATCH = 4096


@dataclass(frozen=True)
class Fit:
    summary: FitSummary
    candidates: Sequence[Candidate]

    def settings_of(self, candidate: Candidate) -> MemorySettings:
        return MemorySettings.of_options(self.summary.settings | candidate.options)

    def cost(self, candidate: Candidate) -> tuple[int, ...]:
        return self.settings_of(candidate).cost(candidate.micro_batch)

    @cached_property
    def ordered(self) -> list[Candidate]:
        """Those that keep the global batch, from the least time to the most by the rule of thumb."""
        kept = [each for each in self.candidates if each.global_batch == self.summary.global_batch]
        return sorted(kept, key=lambda each: (self.cost(each), self.settings_of(each)))

    @cached_property
    def as_written(self) -> Candidate:
        own = self.summary.micro_batch
        return next(each for each in self.candidates if not each.options and each.micro_batch == own)

    @property
    def fits(self) -> bool | None:
        """Whether the job as written fits. None if something that is not modelled could prevent that."""
        if (evaluation := self.summary.evaluation) and evaluation.batch > evaluation.largest_batch:
            return False
        return None if is_within(self.as_written) and self.as_written.excluded else is_within(self.as_written)

    @cached_property
    def cheapest(self) -> Candidate | None:
        return next(filter(is_safe, self.ordered), None)

    @cached_property
    def recommended(self) -> Candidate | None:
        """The job's own settings if they fit at any micro-batch, and else the cheapest that fit."""
        return next((each for each in self.ordered if is_safe(each) and not each.options), self.cheapest)

    @property
    def smaller_eval_batch(self) -> int | None:
        """The one that goes with the recommended candidate, if the job's own does not fit there."""
        evaluation = self.summary.evaluation
        return (
            max(1, evaluation.best_batch) if evaluation and evaluation.best_batch < evaluation.batch else None
        )

    def in_brief(self) -> dict[str, Any]:
        """For the JSON of check and generate."""
        largest = self.summary.largest_micro_batch
        evaluation = self.summary.evaluation and asdict(self.summary.evaluation)
        return {
            "fits": self.fits,
            "largest_micro_batch": largest,
            "as_written": self.as_written.as_dict(),
            "evaluation": evaluation,
        }

    def with_front(self) -> "Fit":
        ranked = (each for each in self.ordered if not each.error)
        costs = {id(each): (rank, each.highest_peak_bytes) for rank, each in enumerate(ranked)}
        front = front_of(costs.values())
        return Fit(
            self.summary, [replace(each, pareto=costs.get(id(each)) in front) for each in self.candidates]
        )


def is_within(candidate: Candidate) -> bool:
    return candidate.is_within_budget and not candidate.error


def is_safe(candidate: Candidate) -> bool:
    return is_within(candidate) and not candidate.excluded


def last_fitting(sizes: Sequence[int], fits: Callable[[int], bool]) -> int:
    """The last of these rising sizes that fits, by bisection. It is 0 if none does."""
    count = bisect_left(sizes, True, key=lambda size: not fits(size))
    return sizes[count - 1] if count else 0

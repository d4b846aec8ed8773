"""The strategy for batches whose shapes may vary, where the samples' lengths are not known beforehand.

The search picks a micro-batch for the usual step. Each step's batches are then judged by their shapes, and
a step with longer samples runs at a smaller micro-batch.
"""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.policy.by_samples import BySamples, ReadAtRest, StartingPoint
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.shape_memory import ShapeMemory
from dsbatch.policy.shape_model import Load
from dsbatch.policy.state import Budgets
from dsbatch.policy.step_figures import StepFigures
from dsbatch.records.memory_usage import ExpectedPeak
from dsbatch.records.run import Step


class BatchShapes(NamedTuple):
    """The micro-batches that all ranks have loaded at `sizes`. Load them again if the choice differs."""

    sizes: Sizes
    shortest: float
    longest: float
    fullest: Load
    held: Load
    """The mean of the fullest micro-batches that are in flight together."""
    can_pad: bool = True
    """False if samples of different shapes cannot share a micro-batch."""


@dataclass(frozen=True, eq=False, kw_only=True)
class ByShapes(BySamples):
    uses_shapes = True

    memory: ShapeMemory
    _shortest: float = math.inf
    _longest: float = 0.0
    """The range of all padded lengths so far."""
    _too_long: float = 0.0
    """The padded length that this step was judged too long at, or 0."""
    _recent_verdicts: tuple[bool, bool] = (False, False)
    """Whether each of the last two steps was too long."""

    @classmethod
    def start(cls, job: StartingPoint, **fields: Any) -> "ByShapes":
        return super().start(job, memory=ShapeMemory(job))

    @property
    def can_shrink(self) -> bool:
        return bool(self._smaller_than(self.sizes))

    def expected_peak(self, bucket: int, budgets: Budgets) -> ExpectedPeak | None:
        return self.memory.expected_peak(bucket) if self._varies else super().expected_peak(bucket, budgets)

    def decide(self, step: int, steps_left: float, budgets: Budgets, read_at_rest: ReadAtRest) -> "ByShapes":
        self.memory.check_budget_can_be_met(budgets)
        try:
            decided = super().decide(step, steps_left, budgets, read_at_rest)
        except OutOfBudgetError:
            if not self._varies:
                raise
            decided = self.moved_near(self.sizes.global_batch, 1, "memory", "no larger micro-batch fits")
        return replace(decided, _too_long=0)

    def after_loading(self, step: int, shapes: BatchShapes, budgets: Budgets) -> "ByShapes":
        lanes = [[shapes.held] * self.memory.job.most_in_flight, [shapes.fullest]]
        loaded = replace(
            self,
            sizes=shapes.sizes,
            memory=replace(self.memory, lanes=lanes, has_accumulation=shapes.sizes.accumulation > 1),
            _shortest=min(self._shortest, shapes.shortest),
            _longest=max(self._longest, shapes.longest),
        )
        return loaded._judged(shapes, budgets) if loaded._varies else loaded

    def on_oom(self, step: int, rank: int, bucket: int, budgets: Budgets) -> "ByShapes":
        policy = self.policy
        if self.sizes.micro_batch != policy.current.micro_batch:
            policy = policy.moved_near(self.sizes.per_rank, self.sizes.micro_batch, "memory", "")
        return replace(self, _too_long=0).with_policy(policy.on_oom(step, rank, bucket, budgets))

    def observe(self, step: int, figures: StepFigures, budgets: Budgets) -> "ByShapes":
        # A step that was too long for the search's micro-batch says nothing about that size.
        seen = super().observe(step, replace(figures, is_full=False) if self._too_long else figures, budgets)
        memory, is_surprise = self.memory.observe(figures, seen.policy.current.ranks, budgets)
        warning = None
        if self._varies:
            memory, warning = memory.observe_excess(figures, budgets, can_shrink=seen.can_shrink)
        return replace(
            seen,
            memory=memory,
            warning=warning,
            cache_clearings=self.cache_clearings + is_surprise,
            _recent_verdicts=(self._recent_verdicts[-1], bool(self._too_long)),
        )

    def described(self, record: Step, earlier: Sizes) -> Step:
        if not any(self._recent_verdicts) or record.replays or record.global_batch != earlier.global_batch:
            return record
        if record.micro_batch > earlier.micro_batch:
            return replace(record, change={"reason": "speed", "message": "the samples are shorter again"})
        if record.micro_batch < earlier.micro_batch and self._too_long:
            message = f"a larger micro-batch of length {self._too_long:.0f} is not known to fit"
            return replace(record, change={"reason": "memory", "message": message})
        return record

    @property
    def _varies(self) -> bool:
        return self._shortest < self._longest

    def _judged(self, shapes: BatchShapes, budgets: Budgets) -> "ByShapes":
        sizes = self.sizes
        if not shapes.can_pad and self.policy.limits.maximum > 1:
            capped = replace(self, policy=self.policy.expecting([], maximum=1))
            return capped.moved_near(sizes.global_batch, 1, "memory", "the samples differ in shape")
        if not self.memory.model:
            return self
        [fitting] = self.memory.model.fitting_tokens(np.array([shapes.longest]), budgets.in_force)
        if sizes.micro_batch * shapes.longest <= fitting:
            return self
        smaller = self._smaller_than(sizes)
        smallest = min(smaller, default=sizes.micro_batch)
        size = max((size for size in smaller if size * shapes.longest <= fitting), default=smallest)
        shrunk = Sizes(size, sizes.per_rank // size, sizes.data_parallel)
        return replace(self, sizes=shrunk, _too_long=shapes.longest)

    def _smaller_than(self, sizes: Sizes) -> list[int]:
        return [size for size in self.policy.choices(sizes.per_rank) if size < sizes.micro_batch]

"""The controller for batches whose shapes may vary, where the samples' lengths are not known beforehand.

The search picks a micro-batch for the usual step. Each step's batches are then judged by their shapes, and
a step with longer samples runs at a smaller micro-batch.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.monitor.backend import Backend
from dsbatch.monitor.measurement import StepFigures
from dsbatch.monitor.shape_controller import ShapeController
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.shape_model import Load, mean_in_flight
from dsbatch.policy.state import SizeLimits
from dsbatch.records.run import Step


class JudgingController(ShapeController):
    _shortest: float
    _longest: float
    """The range of all padded lengths so far."""
    _too_long: float
    """The padded length that this step was judged too long at, or 0."""

    def judge(self, sizes: Sizes, loads: Sequence[Load], *, can_pad: bool = True) -> Sizes:
        """The sizes at which the step fits. Call it before each `start_step`, until it returns `sizes`.

        Args:
            loads: this rank's micro-batches at `sizes`, or none if it takes no data.
            can_pad: false if samples of different shapes cannot share a micro-batch.
        """
        longest = self._share(loads, sizes.accumulation)
        if self._varies and not can_pad and self.limits.maximum > 1:
            self.expect([], 1)
            return self.move_near(sizes.global_batch, 1, "memory", "the samples differ in shape")
        if not self._varies or not self._model:
            return sizes
        [fitting] = self._model.fitting_tokens(np.array([longest]), self._budgets.in_force)
        if sizes.micro_batch * longest <= fitting:
            return sizes
        smaller = [size for size in self._state.choices(sizes.per_rank) if size < sizes.micro_batch]
        fallback = min(smaller, default=sizes.micro_batch)
        size = max((size for size in smaller if size * longest <= fitting), default=fallback)
        self._too_long = longest
        return Sizes(size, sizes.per_rank // size, sizes.data_parallel)

    def _share(self, loads: Sequence[Load], count: int) -> float:
        """Gather what the ranks are about to run, and return the longest padded length."""
        lengths, in_flight = [load.length for load in loads], self._measurer.most_in_flight
        fullest = max(loads, default=Load(0, 0))
        held = max(mean_in_flight(loads, in_flight)) if loads else fullest
        own = min(lengths, default=np.inf), max(lengths, default=0), *fullest, *held
        rows = self._backend.ranks.gather_array(own)
        self._shortest, longest = min(self._shortest, rows[0].min()), float(rows[1].max())
        self._longest = max(self._longest, longest)
        fullest, held = (Load(*rows[first : first + 2, rows[first].argmax()].tolist()) for first in (2, 4))
        self._has_accumulation = count > 1
        self._lanes = [[held] * in_flight, [fullest]]
        return longest

    def _bind(self, backend: Backend, limits: SizeLimits) -> None:
        super()._bind(backend, limits)
        self._shortest, self._longest = np.inf, 0.0
        self._too_long, self._was_too_long = 0.0, False

    @property
    def _varies(self) -> bool:
        return self._shortest < self._longest

    def _decide(self) -> Sizes:
        self._check_budget_can_be_met()
        self._too_long = 0
        try:
            return super()._decide()
        except OutOfBudgetError:
            if not self._varies:
                raise
        return self.move_near(self._running_sizes.global_batch, 1, "memory", "no larger micro-batch fits")

    def _can_shrink(self) -> bool:
        sizes = self._running_sizes
        return any(size < sizes.micro_batch for size in self._state.choices(sizes.per_rank))

    def _shrink(self, rank: int) -> Sizes:
        if (running := self._running_sizes).micro_batch != self._state.current.micro_batch:
            self._state = self._state.moved_near(running.per_rank, running.micro_batch, "memory", "")
        self._too_long = 0
        return super()._shrink(rank)

    def _learn(self, figures: StepFigures, own_samples: float, *, is_full: bool) -> None:
        """A step that was too long for the search's micro-batch says nothing about that size."""
        super()._learn(figures, own_samples, is_full=is_full and not self._too_long)
        self._learn_shapes(figures)
        if self._varies:
            self._note_excess(figures)

    def _record(self, figures: StepFigures, samples: int, epoch: int) -> Step:
        before, record = self.last_sizes, super()._record(figures, samples, epoch)
        is_judged, self._was_too_long = self._too_long or self._was_too_long, bool(self._too_long)
        if not is_judged or record.replays or record.global_batch != before.global_batch:
            return record
        if record.micro_batch > before.micro_batch:
            return replace(record, change={"reason": "speed", "message": "the samples are shorter again"})
        if record.micro_batch < before.micro_batch and self._too_long:
            message = f"a larger micro-batch of length {self._too_long:.0f} is not known to fit"
            return replace(record, change={"reason": "memory", "message": message})
        return record

    def _heap_care(self) -> AbstractContextManager[None]:
        return self._heap_care_for_shapes() if self._varies else super()._heap_care()

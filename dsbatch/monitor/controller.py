"""The policy around one optimizer step of a loop that somebody else owns.

    sizes = controller.before_step(step)
    while True:
        apply the sizes to the engine
        controller.start_step()
        run the step, and leave the loop if no rank ran out of memory
        drop its gradients; sizes = controller.on_oom(rank)
    record = controller.after_step(loss, samples)

The controller holds no data, and never steps or resizes the engine.
"""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import SupportsFloat

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.device import glibc_heap
from dsbatch.device.environment import report_micro_batch
from dsbatch.device.memory import make_meter
from dsbatch.device.meter import Meter
from dsbatch.jobs.budget import Budget
from dsbatch.monitor.backend import Backend
from dsbatch.monitor.breakdown import as_record
from dsbatch.monitor.measurement import StepFigures, StepMeasurer
from dsbatch.policy.micro_batch import fits
from dsbatch.policy.state import NEAR_BUDGET, Budgets, Observation, PolicyState, SizeLimits
from dsbatch.records.candidates import Candidate
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.records.run import Step


class Controller:
    """Make the same calls on all ranks. A method that returns sizes leaves it to the caller to apply them."""

    _backend: Backend
    _meter: Meter
    _measurer: StepMeasurer
    _state: PolicyState
    _budgets: Budgets
    """By bucket."""
    _budget_bytes: np.ndarray
    """The budget in force, by rank."""
    _bucket: int
    """That of this rank."""
    _running_sizes: Sizes
    """The sizes that the last step was started at."""
    _outside_change: dict[str, str] | None
    """Why the sizes changed, if the policy has not changed them since."""
    splits_steps = False
    """Set it if the loop can time a smaller size on part of a step."""
    partial_trial: int | None = None
    """The size to time so in the coming step, which then does not count as full."""
    _keeps_sizes = False
    _needs_saved_bytes = True
    _is_rebound = _was_trimmed = False

    def __init__(self, backend: Backend, budget: Budget | None, limits: SizeLimits) -> None:
        """With no `budget` it only measures, and changes the sizes by itself only after an OOM."""
        if budget:
            budget.check_world_size(backend.ranks.size)
        self._budget = budget
        self.last_step = math.inf
        """The run's last step, if that is known. No size is timed that the steps until then cannot repay."""
        self._step = self._replays = 0
        self._started_at = self._lr = 0.0
        self.last_sizes = backend.sizes
        """The sizes of the last complete step."""
        self._bind(backend, limits)

    @property
    def has_budget(self) -> bool:
        return self._budget is not None

    @property
    def limits(self) -> SizeLimits:
        return self._state.limits

    def rebind(self, backend: Backend, limits: SizeLimits | None = None) -> None:
        """Continue with a rebuilt engine, as after new cuts. The step count is kept; measurements are not."""
        (earlier := self._measurer).abort()
        self._bind(backend, limits or self.limits)
        self._measurer.wants_to_stop, self._is_rebound = earlier.wants_to_stop, True
        self._update_budgets()
        self._clear_cache()
        self._outside_change = {"reason": "manual", "message": "the engine was rebuilt at other sizes"}

    def keeping_sizes(self, message: str) -> "Controller":
        """A controller that goes on from this one, and only measures the sizes that the backend has."""
        self._measurer.abort()
        successor = Controller(self._backend, self._budget, SizeLimits())
        successor._keeps_sizes = True
        successor._measurer = self._measurer
        successor.last_sizes = self.last_sizes
        successor._outside_change = {"reason": "as_loaded", "message": message}
        successor._clear_cache()
        return successor

    def budgets_at(self, step: int) -> np.ndarray:
        """The budget that will be in force in the coming step, by rank."""
        return self._budgets_at(step)[1]

    def micro_batches(self, step: int) -> tuple[list[int], list[int] | None]:
        """The valid micro-batches, and those that fit in the coming step, or None if that is not known."""
        state = self._state
        fitting = state.fitting(self._budgets_at(step)[0]) if state.is_measured else None
        return state.choices(state.current.per_rank), fitting

    def largest_fitting(self, micro_batches: Sequence[int]) -> int | None:
        """The largest of these that is predicted to fit the configured budget. None if none is measured."""
        ranks, budgets = self._state.current.ranks, self._budgets.configured
        return max((size for size in micro_batches if ranks and fits(size, ranks, budgets)), default=None)

    def before_step(self, step: int) -> Sizes:
        """Raises `OutOfBudgetError` if no size fits the configured budget."""
        self._step, self._replays, self._started_at = step, 0, time.perf_counter()
        earlier = self._budgets.configured[self._bucket]
        self._update_budgets()
        if self._budgets.configured[self._bucket] < earlier:
            self._meter.release()  # A limit stops the allocator's growth, and not its use of what it has.
        return self._decide() if self._budget and not self._keeps_sizes else self._backend.sizes

    def start_step(self, data_seconds: float = 0) -> None:
        """Call it once the backend has the sizes. `after_step`, `on_oom` or `abort_step` must follow.

        `data_seconds` is the time that the step has spent so far on loading its data.
        """
        backend, meter, own = self._backend, self._meter, self._bucket
        if (sizes := backend.sizes) != self._running_sizes or self._replays:
            self._running_sizes = sizes
            self._measurer.note_resize()
            self._clear_cache()
        report_micro_batch(self._most_samples())
        self._lr, is_first = backend.lr, self.has_budget and not self._state.is_measured
        near_bytes, backend.must_run_eagerly = NEAR_BUDGET * self._budgets.in_force[own], is_first
        care, self._was_trimmed = self._heap_care(), False
        self._measurer.start(near_bytes, care, data_seconds, is_first=is_first)
        # The smallest micro-batch runs with no limit: it could not be replayed at a smaller size, and its
        # peak must show how much memory it needs.
        is_limited = self.has_budget and backend.recovers and self._can_shrink()
        backend.memory_limit = meter.limit(self._budgets.configured[own]) if is_limited else nullcontext()

    def after_step(
        self,
        loss: SupportsFloat,
        samples: int,
        *,
        epoch: int = 0,
        own_samples: int | None = None,
        is_full: bool | None = None,
    ) -> Step:
        """Learn from the step, and return its record.

        Args:
            loss: this rank's loss. The record has the mean over the ranks.
            samples: the count over all ranks. `own_samples` is this rank's count, by default an equal part.
            is_full: false for a short step, which says nothing about its sizes. By default a step is full if
                it has the whole global batch.
        """
        sizes = self._running_sizes
        is_full = samples >= sizes.global_batch if is_full is None else is_full
        figures = self._measurer.finish(loss, self._extra_figures, is_full=is_full)
        self._learn(figures, own_samples or samples / sizes.data_parallel, is_full=is_full)
        return self._record(figures, samples, epoch)

    def after_partial_trial(self, extra_seconds: float) -> None:
        """`extra_seconds` is what a whole step at the trial's size would add to one at the usual size."""
        assert self.partial_trial
        self._state = self._state.observe_partial_trial(self.partial_trial, extra_seconds)

    def on_oom(self, rank: int) -> Sizes:
        """The sizes to replay the step at, after an OOM on `rank`. Raises if there is no smaller size."""
        self._measurer.abort()
        self._replays, self.partial_trial = self._replays + 1, None
        self._measurer.poll_reachable()  # Another process may be the cause.
        self._update_budgets()
        return self._shrink(rank)

    def abort_step(self) -> None:
        """Stop measuring a step that ended in an exception. This needs no other rank."""
        self._measurer.abort()

    def hold(self, sizes: Sizes) -> Sizes:
        """Run at the user's sizes for as long as they fit."""
        return self._take(self._state.held_at(sizes.per_rank, sizes.micro_batch))

    def move_near(self, global_batch: int, micro_batch: int, reason: str, message: str) -> Sizes:
        """The valid sizes that are nearest to these, with a micro-batch that is no larger if there is one."""
        wanted = max(1, global_batch // self._backend.sizes.data_parallel)
        per_rank = min(
            self.limits.per_rank_batches or [wanted], key=lambda each: abs(math.log(each / wanted))
        )
        return self._take(self._state.moved_near(per_rank, micro_batch, reason, message))

    def resume(self, last_sizes: Sizes, message: str) -> None:
        """Continue a run whose last step another process took at `last_sizes`."""
        self.last_sizes, self._outside_change = last_sizes, {"reason": "resume", "message": message}

    def expect(self, predictions: Sequence[Candidate], maximum: float = math.inf) -> None:
        """Start from a plan's predictions, which measured steps overrule, and cap the micro-batch."""
        total, highest = self._backend.sizes.global_batch, self._measurer.buckets.highest
        by_bucket = [
            replace(each, peak_bytes=each.peak_bytes and highest(np.array(each.peak_bytes)))
            for each in predictions
            if each.global_batch == total
        ]
        self._state = self._state.expecting(by_bucket, min(maximum, self.limits.maximum))

    def request_stop(self) -> None:
        """Call it on any rank, even in a signal handler. The step's all-gather tells the others."""
        self._measurer.wants_to_stop = True

    @property
    def is_stopping(self) -> bool:
        """True on all ranks once a step has ended after a `request_stop`."""
        return self._measurer.is_stopping

    def time_every_step(self) -> None:
        self._measurer.time_every_step()

    def _bind(self, backend: Backend, limits: SizeLimits) -> None:
        self._backend, self._meter, self._running_sizes = backend, make_meter(backend.device), backend.sizes
        self._state = PolicyState.start(backend.sizes.per_rank, backend.sizes.micro_batch, limits)
        self._measurer = StepMeasurer(backend, self._meter, counts_saved=self._needs_saved_bytes)
        self._bucket = self._measurer.buckets.of_rank[backend.ranks.rank]
        smallest = self._measurer.buckets.lowest(self._measurer.device_bytes)
        self._budgets, self._budget_bytes = Budgets(smallest, smallest), self._measurer.device_bytes
        self._is_cache_fresh = True
        self._outside_change = None

    def _decide(self) -> Sizes:
        state = self._state.ending_in(self.last_step + 1 - self._step)
        state, self.partial_trial = state.decide(self._step, self._budgets, self._read_at_rest), None
        # cuDNN's search at the pieces' shape could run out of memory, and the usual size would be blamed.
        may_split = self.splits_steps and state.change is not self._state.change and not self._meter.autotunes
        if may_split and (partial := state.as_partial_trial(self._budgets)):
            state, self.partial_trial = partial
        return self._take(state)

    def _shrink(self, rank: int) -> Sizes:
        bucket = self._measurer.buckets.of_rank[rank]
        return self._take(self._state.on_oom(self._step, rank, self._budgets, bucket))

    def _can_shrink(self) -> bool:
        return self._state.can_shrink and not self._keeps_sizes

    def _most_samples(self) -> int:
        return self._running_sizes.micro_batch

    def _extra_figures(self) -> Sequence[float]:
        """More of this rank's figures for the step's all-gather."""
        return ()

    def _clear_cache(self) -> None:
        self._is_cache_fresh = True
        if self._backend.device.type == "cpu":
            glibc_heap.compact(self._meter.device_bytes)
        else:
            self._meter.release()

    def _record(self, figures: StepFigures, samples: int, epoch: int) -> Step:
        sizes = self._running_sizes
        is_changed, self.last_sizes = sizes != self.last_sizes and bool(self._step or self._replays), sizes
        change = self._outside_change or self._state.change
        return Step(
            step=self._step,
            epoch=epoch,
            loss=figures.loss if math.isfinite(figures.loss) else None,
            lr=self._lr,
            seconds=time.perf_counter() - self._started_at,
            samples=samples,
            global_batch=sizes.global_batch,
            micro_batch=sizes.micro_batch,
            accumulation=sizes.accumulation,
            data_parallel=sizes.data_parallel,
            peak_bytes=figures.peak_bytes.astype(np.int64).tolist(),
            budget_bytes=self._budget_bytes.tolist(),
            change=dict(change) if is_changed and change else None,
            replays=self._replays,
            split_seconds=as_record(figures.breakdown),
            split_estimated=figures.is_breakdown_estimated,
            skipped=figures.is_skipped,
            metrics=figures.metrics,
            cuts=self._backend.cuts,
        )

    def _take(self, state: PolicyState) -> Sizes:
        if state.change is not self._state.change:
            self._outside_change = None
        self._state, current = state, state.current
        return Sizes(
            current.micro_batch, current.per_rank // current.micro_batch, self._running_sizes.data_parallel
        )

    def _update_budgets(self) -> None:
        self._budgets, self._budget_bytes = self._budgets_at(self._step)

    def _budgets_at(self, step: int) -> tuple[Budgets, np.ndarray]:
        configured, lowest = self._measurer.device_bytes, self._measurer.buckets.lowest
        if self._budget:
            size_bytes, fraction = np.array(self._budget.amounts_at(step), dtype=np.float64).T
            configured = size_bytes + fraction * configured
        in_force = np.minimum(configured, self._measurer.reachable_bytes)
        both = np.array([configured, in_force]).clip(max=2**62).astype(np.int64)
        return Budgets(*lowest(both)), both[1]

    def _learn(self, figures: StepFigures, own_samples: float, *, is_full: bool) -> None:
        state, was_cache_fresh, self._is_cache_fresh = self._state, self._is_cache_fresh, False
        if figures.is_representative and self._budget and not state.is_measured:
            self._state = state.observe_first(self._measurer.memory_models(figures, own_samples))
            self._is_cache_fresh = True
        elif figures.is_representative and is_full and state.is_measured:
            observation = Observation(figures.seconds, figures.peaks, was_cache_fresh)
            self._state = state.observe(self._step, observation, self._budgets)
        if figures.is_autotuned or self._state.remeasure_after == self._step:
            self._meter.release()
            self._is_cache_fresh = True

    def _read_at_rest(self) -> list[MemoryUsage]:
        self._is_cache_fresh = True
        return self._measurer.read_at_rest()

    def _heap_care(self) -> AbstractContextManager[None]:
        """Near its budget, a CPU rank gives freed memory back to the kernel during the step."""
        current = self._state.current
        if self._backend.device.type != "cpu" or not (current.ranks or self._is_rebound):
            return nullcontext()
        budget = self._budgets.in_force[self._bucket]
        if not current.ranks:  # Nothing is known of the peak at new cuts.
            return self._keeping_heap_within(budget, budget, self._meter.held_bytes(), is_guess=True)
        own = current.ranks[self._bucket]
        peak = int(own.peak_bytes(current.micro_batch))
        is_guess = current.micro_batch not in own.peaks and max(own.peaks.values()) > budget
        return self._keeping_heap_within(
            budget, peak, own.resting_bytes, is_guess=is_guess, was_trimmed=self._was_trimmed
        )

    def _keeping_heap_within(
        self, budget: int, peak: int, resting: int, **options: bool
    ) -> AbstractContextManager[None]:
        def note_trim() -> None:
            self._was_trimmed = True

        return glibc_heap.keeping_within(
            self._backend.module, self._meter.held_bytes, budget, peak, resting, on_trim=note_trim, **options
        )

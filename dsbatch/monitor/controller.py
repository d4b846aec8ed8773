"""Carries the policy out: pools the ranks' measurements, and applies the one decision on each."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, SupportsFloat

from torch import distributed

from dsbatch.batch import Sizes, divisors
from dsbatch.device.activations import FirstStepMemory, measuring_first_step
from dsbatch.device.collectives import gather
from dsbatch.device.meter import POLL_SECONDS, Meter, Usage
from dsbatch.jobs.budget import Budget
from dsbatch.monitor.backend import Backend
from dsbatch.policy import micro_batch as policy
from dsbatch.policy.global_batch import GlobalBatchState, Move, next_move
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.records.candidates import Candidate
from dsbatch.records.step_breakdown import Breakdown, BreakdownSampler, PipelinePosition, Timing, breakdown_of

_FIRST_BAN = 50
"""Steps for which a size that ran out of memory is not tried. Each further failed step quadruples it."""
_RELIEF = 1.1
"""The ban ends early if the budget of the rank that failed grows by this factor."""
_NEAR_BUDGET = 0.9
_UNNOTICED = 0.002
"""A change of a peak or a budget, as a fraction of the budget, that is well inside the policy's margins."""
_STEPS_BETWEEN_DOUBTS = 50
"""A peak that comes back sooner after the cache was released is the job's own."""
_SPLIT_PERIOD_SECONDS = {"cuda": 8.0, "cpu": 0.25}
"""Timing a step's parts takes thousands of CUDA events at ZeRO 3, and next to nothing on a CPU."""


@dataclass
class Reading:
    own_loss: SupportsFloat = 0.0
    """To be set during the step. The other fields are filled in after it."""
    loss: float = 0.0
    peak_bytes: list[int] = field(default_factory=list)
    split_seconds: Breakdown | None = None
    split_estimated: bool = False
    skipped: bool = False


class Controller:
    """Every rank keeps the same facts about all ranks, so a steady step needs one small all-gather."""

    def __init__(
        self, backend: Backend, meter: Meter, budget: Budget | None, least: int, unit: int, ladder: list[int]
    ) -> None:
        """`ladder` has a rank's shares of the global batches that it may choose; none in `hold` mode."""
        self._backend, self._meter, self._budget = backend, meter, budget
        self._least, self._unit, self._ladder = least, unit, ladder
        self._rank = distributed.get_rank()
        self._rung = GlobalBatchState(backend.sizes.per_rank, backend.sizes.micro_batch)
        self._visited: dict[int, GlobalBatchState] = {}
        self._expected_peaks: dict[int, list[int]] = {}
        self._settled_on: Any = None
        self._banned: float = math.inf
        self._banned_until = self._failed_steps = self._failed_rank = self._failed_budget = 0
        self._step, self._failed_step, self._doubted_step = 0, -1, -_STEPS_BETWEEN_DOUBTS
        self._is_cache_fresh = self._are_shapes_new = True
        self.sampler = BreakdownSampler(_SPLIT_PERIOD_SECONDS.get(backend.device.type, 0))
        self.most: float = math.inf
        """The largest micro-batch that it may choose."""
        self.change: dict[str, str] | None = None
        """Why the sizes last changed."""
        self._own_reachable_bytes, self._polled_at = meter.reachable_bytes(), time.perf_counter()
        self._device_bytes, self._reachable_bytes, *positions = gather(
            [meter.device_bytes, self._own_reachable_bytes, *backend.position]
        )
        self._positions = [PipelinePosition(*map(int, position)) for position in zip(*positions, strict=True)]
        self._allowed = [int(each) for each in self._device_bytes]
        self.budgets = self._allowed
        """Each rank's budget in force: the lower of the configured one and what it can get."""

    def before_step(self, step: int) -> None:
        """Resize if need be."""
        self._step, earlier = step, self._allowed[self._rank]
        if self._budget:
            self._allowed = [self._budget.at(step, int(each)) for each in self._device_bytes]
        if self._allowed[self._rank] < earlier:
            self._meter.release()  # A limit stops the allocator's growth, and not its use of what it has.
        self._update_budgets()
        if self._banned < math.inf and self.budgets[self._failed_rank] > _RELIEF * self._failed_budget:
            self._banned, self._failed_steps = math.inf, 0
        if step >= self._banned_until:
            self._banned = math.inf
        if not self._rung.ranks or self._is_still_settled():
            return
        move = self._decide()
        if self._sizes_of(move.rung) != self._backend.sizes:
            self._rest()  # The other sizes' peaks may be stale: bring them up to date, and ask again.
            move = self._decide()
        is_steady = move.rung == self._rung
        self._apply(move)
        self._settled_on = (self._grounds(), self._amounts()) if is_steady else None

    def expect(self, predictions: Sequence[Candidate]) -> None:
        seconds = {each.micro_batch: each.seconds_per_step for each in predictions if each.seconds_per_step}
        self._rung = replace(self._rung, search=replace(self._rung.search, expected=seconds))
        self._expected_peaks = {
            each.micro_batch: each.peak_bytes
            for each in predictions
            if each.peak_bytes and not each.extrapolated
        }

    def hold(self, sizes: Sizes) -> None:
        self.go_to(sizes.per_rank, sizes.micro_batch, "manual", "resized by hand")
        self._rung = replace(self._rung, search=policy.held_by_hand(self._rung.search))

    def go_near(self, share: int, micro_batch: int, reason: str, message: str) -> None:
        """To the largest of the share's micro-batches that is no larger than this one."""
        sizes = self._choices(share) or [1]
        self.go_to(
            share, max((size for size in sizes if size <= micro_batch), default=sizes[0]), reason, message
        )

    def go_to(self, share: int, micro_batch: int, reason: str, message: str) -> None:
        rung = self._rung
        if share != rung.share:
            rung, self._expected_peaks = self._visited.get(share) or rung.at(share), {}
        self._apply(Move(replace(rung, micro_batch=micro_batch), reason, message))

    def after_failure(self, step: int, rank: int) -> None:
        """Shrink for a replay, as `rank` has run out of memory."""
        share, failed = self._rung.share, self._rung.micro_batch
        if not any(size < failed for size in self._choices(share)):
            raise policy.OutOfBudgetError(
                f"Rank {rank} runs out of memory in step {step} even at the smallest micro-batch, {failed}. "
                "Use more stages, activation checkpointing or shorter samples."
            )
        self._failed_steps += step != self._failed_step
        self._banned, self._failed_step, self._failed_rank = failed, step, rank
        self._banned_until = step + _FIRST_BAN * 4 ** max(0, self._failed_steps - 1)
        message = f"rank {rank} ran out of memory at micro-batch {failed}; the step ran again"
        self.go_near(share, failed // 2, "out_of_memory", message)
        self._rung = replace(self._rung, search=replace(self._rung.search, steps=0, ceiling=None))
        self._own_reachable_bytes = self._meter.reachable_bytes()  # Another process may be the cause.
        [self._reachable_bytes] = gather([self._own_reachable_bytes])
        self._update_budgets()
        self._failed_budget = self.budgets[rank]

    @contextmanager
    def measuring(self, samples: int, is_typical: bool) -> Iterator[Reading]:
        """Measure the step in the block. A short one says nothing of its micro-batch, and is not kept."""
        backend, meter, reading = self._backend, self._meter, Reading()
        is_first, is_timed = self._budget is not None and not self._rung.ranks, self.sampler.is_due()
        start = time.perf_counter()
        with self._care():
            meter.start_step(_NEAR_BUDGET * self.budgets[self._rank])
            backend.memory_limit = self._limit()
            with (
                measuring_first_step(backend.module, backend.optimizer, meter)
                if is_first
                else nullcontext() as survey
            ):
                if is_timed:
                    backend.timer.start(backend.untimed_part)
                try:
                    yield reading
                finally:
                    backend.timer.stop()
        own_loss = float(reading.own_loss)  # The step's one wait for the device.
        timing, end = backend.timer.read() if is_timed else (), time.perf_counter()
        if end - self._polled_at > POLL_SECONDS:
            self._own_reachable_bytes, self._polled_at = meter.reachable_bytes(), end
        is_autotuning = self._are_shapes_new and meter.autotunes
        own = [
            own_loss,
            end - start,
            *meter.peak(),
            self._own_reachable_bytes,
            backend.was_skipped,
            is_autotuning,
        ]
        losses, times, peaks, fragments, self._reachable_bytes, skipped, autotuned, *parts = gather(
            [*own, *timing]
        )
        reading.loss, reading.peak_bytes = sum(losses) / len(losses), [int(peak) for peak in peaks]
        reading.skipped, reading.split_estimated, seconds = any(skipped), not is_timed, max(times)
        # A skipped step has no update, and early in a run no optimizer state, so it looks small and quick.
        is_usual = not reading.skipped and not any(autotuned)
        if is_timed:
            timings = [Timing(*each) for each in zip(*parts, strict=True)]
            reading.split_seconds = breakdown_of(
                timings, self._positions, seconds, backend.sizes.accumulation
            )
            if is_usual and is_typical:
                self.sampler.keep(reading.split_seconds, seconds)
        else:
            reading.split_seconds = self.sampler.estimate(seconds)

        was_cache_fresh, self._is_cache_fresh, self._are_shapes_new = self._is_cache_fresh, False, False
        if is_usual and survey:
            ranks = self._footprints(survey, samples, int(fragments[self._rank]))
            self._rung, self._visited = replace(self._rung, ranks=ranks), {}
        elif is_usual and is_typical and self._rung.ranks:
            usages = [Usage(int(peak), int(part)) for peak, part in zip(peaks, fragments, strict=True)]
            self._learn(usages if was_cache_fresh else self._believed(usages), seconds)
        elif any(autotuned):
            self._release()

    def _believed(self, usages: list[Usage]) -> list[Usage]:
        """An old cache may explain a peak over the budget, or a new one near it. Then measure again."""
        size = self._rung.micro_batch
        if self._step - self._doubted_step < _STEPS_BETWEEN_DOUBTS or not any(
            usage.fragment_bytes
            and usage.total_bytes > max(_NEAR_BUDGET * budget, min(budget, rank.peaks.get(size, 0)))
            for usage, budget, rank in zip(usages, self.budgets, self._rung.ranks, strict=True)
        ):
            return usages
        self._doubted_step = self._step
        self._release()
        return [Usage(usage.floor_bytes) for usage in usages]

    def _learn(self, usages: list[Usage], seconds: float) -> None:
        rung = self._rung
        ranks = [
            rank.after_step(rung.micro_batch, *usage) for rank, usage in zip(rung.ranks, usages, strict=True)
        ]
        self._rung = GlobalBatchState(
            rung.share, rung.micro_batch, ranks, rung.search.after_step(rung.micro_batch, seconds)
        )

    def _release(self) -> None:
        self._meter.release()
        self._is_cache_fresh = True

    def _update_budgets(self) -> None:
        self.budgets = [int(min(pair)) for pair in zip(self._allowed, self._reachable_bytes, strict=True)]

    def _is_still_settled(self) -> bool:
        """Whether the last decision stands, as the size fits and nothing has moved by more than noise."""
        if not self._settled_on or self._settled_on[0] != self._grounds():
            return False
        return all(
            peak <= budget and max(abs(peak - then[0]), abs(budget - then[1])) < _UNNOTICED * budget
            for (peak, budget), then in zip(self._amounts(), self._settled_on[1], strict=True)
        )

    def _grounds(self) -> Any:
        rung = self._rung
        return rung.share, rung.micro_batch, rung.search, self._banned, self.most

    def _amounts(self) -> list[tuple[float, int]]:
        """Each rank's peak and budget."""
        size = self._rung.micro_batch
        return [
            (rank.peak_bytes(size), budget)
            for rank, budget in zip(self._rung.ranks, self.budgets, strict=True)
        ]

    def _limit(self) -> AbstractContextManager[None]:
        """Only if the step could be replayed at a smaller size. The smallest must show what it needs."""
        rung = self._rung
        if self._backend.recovers and min(self._choices(rung.share), default=math.inf) < rung.micro_batch:
            return self._meter.limit(self._allowed[self._rank])
        return nullcontext()

    def _care(self) -> AbstractContextManager[None]:
        if not self._rung.ranks:
            return nullcontext()
        own = self._rung.ranks[self._rank]
        peak = int(own.peak_bytes(self._rung.micro_batch))
        return self._meter.keeping_within(
            self._backend.module, self.budgets[self._rank], peak, own.resting_bytes
        )

    def _choices(self, share: int) -> list[int]:
        valid = _valid_micro_batches(share, self._least, self._unit, self._backend.accumulation_unit)
        return [size for size in valid if size <= self.most and size < self._banned]

    def _decide(self) -> Move:
        rung = self._rung
        if not self._choices(rung.share):
            return Move(rung)  # A size that was set by hand.
        try:
            return next_move(rung, self._ladder, self._visited, self._choices, self.budgets)
        except policy.OutOfBudgetError:
            # This raises if the configured budget is at fault.
            next_move(rung, self._ladder, self._visited, self._choices, self._allowed)
        # The pressure may pass, and stopping is the one sure way to lose the run.
        least = replace(
            rung, micro_batch=self._choices(rung.share)[0], search=replace(rung.search, ceiling=0)
        )
        return Move(least, "memory", "other processes have left too little memory for any size")

    def _sizes_of(self, rung: GlobalBatchState) -> Sizes:
        return Sizes(rung.micro_batch, rung.share // rung.micro_batch, self._backend.sizes.data_parallel)

    def _apply(self, move: Move) -> None:
        if move.rung.share != self._rung.share:
            self._visited[self._rung.share] = self._rung
        self._rung = move.rung
        if (sizes := self._sizes_of(move.rung)) != self._backend.sizes:
            self._backend.resize(sizes)
            self._meter.start_afresh()
            self._is_cache_fresh = self._are_shapes_new = True
            self.sampler.restart()
            self.change = {"reason": move.reason, "message": move.message}

    def _rest(self) -> None:
        self._release()
        resting = list(zip(*gather(self._meter.held()), strict=True))

        def rested(rung: GlobalBatchState, running: int) -> GlobalBatchState:
            pairs = zip(rung.ranks, resting, strict=True)
            ranks = [rank.at_rest(int(held), running, int(fragments)) for rank, (held, fragments) in pairs]
            return replace(rung, ranks=ranks)

        self._rung = rested(self._rung, self._rung.micro_batch)
        self._visited = {share: rested(rung, 0) for share, rung in self._visited.items()}

    def _footprints(
        self, survey: FirstStepMemory, samples: int, fragment_bytes: int
    ) -> list[RankMemoryModel]:
        self._release()
        rung, peak_bytes = self._rung, survey.later_peak_bytes
        own = [self._backend.in_flight, survey.gradient_bytes, *self._meter.held(), peak_bytes]
        sample_bytes, *facts = gather([survey.saved_bytes / samples, *own, peak_bytes - fragment_bytes])
        footprints = []
        for rank, row in enumerate(zip(*facts, strict=True)):
            in_flight, gradient_bytes, resting_bytes, resting_fragment_bytes, peak, floor = map(int, row)
            footprints.append(
                RankMemoryModel(
                    samples_per_step=rung.share,
                    in_flight=in_flight,
                    sample_bytes=sample_bytes[rank],
                    gradient_bytes=gradient_bytes,
                    resting_bytes=resting_bytes,
                    resting_fragment_bytes=resting_fragment_bytes,
                    peaks={rung.micro_batch: peak},
                    floors={rung.micro_batch: floor},
                    fragments={rung.micro_batch: peak - floor},
                    provisional=rung.micro_batch,
                    expected={size: peaks[rank] for size, peaks in self._expected_peaks.items()},
                )
            )
        return footprints


@lru_cache(64)
def _valid_micro_batches(share: int, least: int, unit: int, accumulation_unit: int) -> list[int]:
    return [
        size
        for size in divisors(share)
        if min(least, share) <= size and size % unit == 0 and share // size % accumulation_unit == 0
    ]

"""Carries the policy out: pools the ranks' measurements, and applies the one decision on each."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean

from torch import distributed

from dsbatch.batch import Sizes, divisors
from dsbatch.jobs.budget import Budget
from dsbatch.records import Candidate
from dsbatch.runtime import policy
from dsbatch.runtime.collectives import gather
from dsbatch.runtime.forecast import Footprint
from dsbatch.runtime.ladder import Move, Rung, next_move
from dsbatch.runtime.memory import Meter
from dsbatch.runtime.stepping import Stepper
from dsbatch.runtime.survey import Survey, surveying
from dsbatch.split import Seat, Split, Timing, split_of

_FIRST_BAN = 50
"""Steps for which a size that ran out of memory is not tried. Each further failure quadruples it."""


@dataclass
class Reading:
    loss: float = 0.0
    """Set to this rank's loss during the step; the mean over ranks after it."""
    peak_bytes: list[int] = field(default_factory=list)
    split_seconds: Split | None = None


class Governor:
    """Every rank keeps the same facts about all ranks, so a steady step needs one small all-gather."""

    def __init__(
        self, driver: Stepper, meter: Meter, budget: Budget | None, least: int, unit: int, ladder: list[int]
    ) -> None:
        """`ladder` has a rank's shares of the global batches that it may choose; none in `hold` mode."""
        self._driver, self._meter, self._budget, self._least, self._ladder = (
            driver,
            meter,
            budget,
            least,
            ladder,
        )
        self._rung = Rung(driver.sizes.per_rank, driver.sizes.micro_batch)
        self._unit = unit
        self._visited: dict[int, Rung] = {}
        self._expected_peaks: dict[int, list[int]] = {}
        self._banned: float = math.inf
        self._banned_until = self._failures = 0
        self.most: float = math.inf
        """The largest micro-batch that it may choose."""
        self.change: dict[str, str] | None = None
        """Why the sizes last changed."""
        self._device_bytes, self._reachable_bytes, *seats = gather(
            [meter.device_bytes, meter.reachable_bytes(), *driver.seat]
        )
        self._seats = [Seat(*map(int, seat)) for seat in zip(*seats, strict=True)]

    def before_step(self, step: int) -> list[int]:
        """Resize if need be. Returns each rank's budget in force."""
        allowed = [
            int(self._budget.at(step, int(each)) if self._budget else each) for each in self._device_bytes
        ]
        budgets = [int(min(pair)) for pair in zip(allowed, self._reachable_bytes, strict=True)]
        if step >= self._banned_until:
            self._banned = math.inf
        if self._rung.ranks:
            move = self._decide(budgets, allowed)
            if self._sizes_of(move.rung) != self._driver.sizes:
                self._rest()  # The other sizes' peaks may be stale: bring them up to date, and ask again.
                move = self._decide(budgets, allowed)
            self._apply(move)
        return budgets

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
        self._banned, self._banned_until = failed, step + _FIRST_BAN * 4**self._failures
        self._failures += 1
        message = f"rank {rank} ran out of memory at micro-batch {failed}; the step ran again"
        self.go_near(share, failed // 2, "out_of_memory", message)
        self._rung = replace(self._rung, search=replace(self._rung.search, steps=0, ceiling=None))

    @contextmanager
    def measuring(self, samples: int, budgets: list[int], is_typical: bool) -> Iterator[Reading]:
        """Measure the step in the block. A short one says nothing of its micro-batch, and is not kept."""
        driver, meter, rung, reading = self._driver, self._meter, self._rung, Reading()
        is_first = self._budget is not None and not rung.ranks
        start = time.perf_counter()
        with self._care(budgets[distributed.get_rank()]):
            meter.start_step()
            watch = surveying(driver.module, driver.optimizer, meter) if is_first else nullcontext()
            with watch as survey:
                driver.stopwatch.start(driver.untimed_part)
                yield reading
                timing = driver.stopwatch.stop()
        losses, seconds, peaks, self._reachable_bytes, *parts = gather(
            [reading.loss, time.perf_counter() - start, meter.peak_bytes(), meter.reachable_bytes(), *timing]
        )
        timings = [Timing(*own) for own in zip(*parts, strict=True)]
        reading.split_seconds = split_of(timings, self._seats, max(seconds), driver.sizes.accumulation)
        reading.loss, reading.peak_bytes = fmean(losses), [int(peak) for peak in peaks]

        if survey:
            self._rung, self._visited = replace(rung, ranks=self._footprints(survey, samples)), {}
        elif rung.ranks and is_typical:
            pairs = zip(rung.ranks, reading.peak_bytes, strict=True)
            ranks = [rank.after_step(rung.micro_batch, peak) for rank, peak in pairs]
            self._rung = replace(
                rung, ranks=ranks, search=rung.search.after_step(rung.micro_batch, max(seconds))
            )

    def _care(self, budget: int) -> AbstractContextManager[None]:
        if not self._rung.ranks:
            return nullcontext()
        own = self._rung.ranks[distributed.get_rank()]
        peak = int(own.peak_bytes(self._rung.micro_batch))
        return self._meter.keeping_within(self._driver.module, budget, peak, own.resting_bytes)

    def _choices(self, share: int) -> list[int]:
        return [
            size
            for size in divisors(share)
            if min(self._least, share) <= size <= self.most
            and size < self._banned
            and size % self._unit == 0
            and share // size % self._driver.accumulation_unit == 0
        ]

    def _decide(self, budgets: list[int], allowed: list[int]) -> Move:
        rung = self._rung
        if not self._choices(rung.share):
            return Move(rung)  # A size that was set by hand.
        try:
            return next_move(rung, self._ladder, self._visited, self._choices, budgets)
        except policy.OutOfBudgetError:
            next_move(
                rung, self._ladder, self._visited, self._choices, allowed
            )  # Raises, if the budget is at fault.
        # The pressure may pass, and stopping is the one sure way to lose the run.
        least = replace(
            rung, micro_batch=self._choices(rung.share)[0], search=replace(rung.search, ceiling=0)
        )
        return Move(least, "memory", "other processes have left too little memory for any size")

    def _sizes_of(self, rung: Rung) -> Sizes:
        return Sizes(rung.micro_batch, rung.share // rung.micro_batch, self._driver.sizes.data_parallel)

    def _apply(self, move: Move) -> None:
        if move.rung.share != self._rung.share:
            self._visited[self._rung.share] = self._rung
        self._rung = move.rung
        if (sizes := self._sizes_of(move.rung)) != self._driver.sizes:
            self._driver.resize(sizes)
            self._meter.start_afresh()
            self.change = {"reason": move.reason, "message": move.message}

    def _rest(self) -> None:
        self._meter.release()
        [resting] = gather([self._meter.held_bytes()])

        def rested(rung: Rung, running: int) -> Rung:
            pairs = zip(rung.ranks, resting, strict=True)
            return replace(rung, ranks=[rank.at_rest(int(held), running) for rank, held in pairs])

        self._rung = rested(self._rung, self._rung.micro_batch)
        self._visited = {share: rested(rung, 0) for share, rung in self._visited.items()}

    def _footprints(self, survey: Survey, samples: int) -> list[Footprint]:
        self._meter.release()
        rung = self._rung
        facts = gather(
            [
                self._driver.in_flight,
                survey.saved_bytes / samples,
                survey.gradient_bytes,
                self._meter.held_bytes(),
                survey.later_peak_bytes,
            ]
        )
        return [
            Footprint(
                samples_per_step=rung.share,
                in_flight=int(in_flight),
                sample_bytes=sample_bytes,
                gradient_bytes=int(gradient_bytes),
                resting_bytes=int(resting_bytes),
                peaks={rung.micro_batch: int(peak_bytes)},
                provisional=rung.micro_batch,
                expected={size: peaks[rank] for size, peaks in self._expected_peaks.items()},
            )
            for rank, (in_flight, sample_bytes, gradient_bytes, resting_bytes, peak_bytes) in enumerate(
                zip(*facts, strict=True)
            )
        ]

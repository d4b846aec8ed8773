"""Carries the policy out: pools the ranks' measurements, and applies the one decision on each."""

import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from statistics import fmean

from torch import distributed

from dsbatch.batch import Sizes
from dsbatch.jobs.budget import Budget
from dsbatch.records import Candidate
from dsbatch.runtime import policy
from dsbatch.runtime.collectives import gather
from dsbatch.runtime.engine.drivers import Driver
from dsbatch.runtime.forecast import Footprint
from dsbatch.runtime.memory import Meter
from dsbatch.runtime.search import Search
from dsbatch.runtime.survey import Survey, surveying


@dataclass
class Reading:
    loss: float = 0.0
    """Set to this rank's loss during the step; the mean over ranks after it."""
    peak_bytes: list[int] = field(default_factory=list)


class Governor:
    """Every rank keeps the same facts about all ranks, so a steady step needs one small all-gather."""

    def __init__(self, driver: Driver, meter: Meter, budget: Budget | None, choices: list[int]) -> None:
        self._driver = driver
        self._meter = meter
        self._budget = budget
        self._choices = choices
        self._ranks: list[Footprint] = []
        self._search = Search()
        self._expected_peaks: dict[int, list[int]] = {}
        self._change: dict[str, str] | None = None
        self._device_bytes, self._reachable_bytes = gather([meter.device_bytes, meter.reachable_bytes()])

    def before_step(self, step: int) -> tuple[dict[str, str] | None, list[int]]:
        """Resize if need be. Returns why the sizes last changed, and each rank's budget in force."""
        budgets = [
            int(min(reachable, self._budget.at(step, int(device)) if self._budget else device))
            for device, reachable in zip(self._device_bytes, self._reachable_bytes, strict=True)
        ]
        if self._ranks:
            sizes = self._driver.sizes
            decision = self._decide(budgets)
            if decision.micro_batch != sizes.micro_batch:
                self._rest()  # The other sizes' peaks may be stale: bring them up to date, and ask again.
                decision = self._decide(budgets)
            self._search = decision.search
            if (chosen := decision.micro_batch) != sizes.micro_batch:
                accumulation = sizes.micro_batch * sizes.accumulation // chosen
                self._resize(
                    Sizes(chosen, accumulation, sizes.data_parallel), decision.reason, decision.message
                )
        return self._change, budgets

    def expect(self, predictions: Sequence[Candidate]) -> None:
        seconds = {each.micro_batch: each.seconds_per_step for each in predictions if each.seconds_per_step}
        self._search = replace(self._search, expected=seconds)
        self._expected_peaks = {
            each.micro_batch: each.peak_bytes
            for each in predictions
            if each.peak_bytes and not each.extrapolated
        }

    def hold(self, sizes: Sizes) -> None:
        self._search = policy.held_by_hand(self._search)
        if sizes != self._driver.sizes:
            self._resize(sizes, "manual", "resized by hand")

    @contextmanager
    def measuring(self, samples: int, budgets: list[int], is_typical: bool) -> Iterator[Reading]:
        """Measure the step in the block. A short one says nothing of its micro-batch, and is not kept."""
        engine, meter, reading = self._driver.engine, self._meter, Reading()
        is_first = self._budget is not None and not self._ranks
        start = time.perf_counter()
        with self._care(budgets[distributed.get_rank()]):
            meter.start_step()
            watch = surveying(engine.module, engine.basic_optimizer, meter) if is_first else nullcontext()
            with watch as survey:
                yield reading
        losses, seconds, peaks, self._reachable_bytes = gather(
            [reading.loss, time.perf_counter() - start, meter.peak_bytes(), meter.reachable_bytes()]
        )
        reading.loss, reading.peak_bytes = fmean(losses), [int(peak) for peak in peaks]

        micro_batch = self._driver.sizes.micro_batch
        if survey:
            self._ranks = self._footprints(survey, samples)
        elif self._ranks and is_typical:
            pairs = zip(self._ranks, reading.peak_bytes, strict=True)
            self._ranks = [rank.after_step(micro_batch, peak) for rank, peak in pairs]
            self._search = self._search.after_step(micro_batch, max(seconds))

    def _care(self, budget: int) -> AbstractContextManager[None]:
        if self._ranks:
            own = self._ranks[distributed.get_rank()]
            peak = int(own.peak_bytes(self._driver.sizes.micro_batch))
            if budget - peak < (working_bytes := peak - own.resting_bytes):
                return self._meter.near_budget(self._driver.engine.module, budget, working_bytes)
        return nullcontext()

    def _decide(self, budgets: list[int]) -> policy.Decision:
        current = self._driver.sizes.micro_batch
        return policy.decide(current, self._choices, self._ranks, budgets, self._search)

    def _resize(self, sizes: Sizes, reason: str, message: str) -> None:
        self._driver.resize(sizes)
        self._meter.release()
        self._change = {"reason": reason, "message": message}

    def _rest(self) -> None:
        self._meter.release()
        [resting] = gather([self._meter.held_bytes()])
        current = self._driver.sizes.micro_batch
        self._ranks = [
            rank.at_rest(int(held), current) for rank, held in zip(self._ranks, resting, strict=True)
        ]

    def _footprints(self, survey: Survey, samples: int) -> list[Footprint]:
        self._meter.release()
        sizes = self._driver.sizes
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
                samples_per_step=sizes.micro_batch * sizes.accumulation,
                in_flight=int(in_flight),
                sample_bytes=sample_bytes,
                gradient_bytes=int(gradient_bytes),
                resting_bytes=int(resting_bytes),
                peaks={sizes.micro_batch: int(peak_bytes)},
                provisional=sizes.micro_batch,
                expected={size: peaks[rank] for size, peaks in self._expected_peaks.items()},
            )
            for rank, (in_flight, sample_bytes, gradient_bytes, resting_bytes, peak_bytes) in enumerate(
                zip(*facts, strict=True)
            )
        ]

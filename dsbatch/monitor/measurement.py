"""Measuring one optimizer step on this rank, and gathering all ranks' figures in one collective."""

import time
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import SupportsFloat

from dsbatch.device.activations import FirstStepMemory, measuring_first_step
from dsbatch.device.meter import POLL_SECONDS, Meter
from dsbatch.monitor.backend import Backend
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.records.step_breakdown import Breakdown, BreakdownSampler, PipelinePosition, Timing, breakdown_of

_BREAKDOWN_PERIOD_SECONDS = {"cuda": 8.0, "cpu": 0.25}
"""Timing a step's parts takes thousands of CUDA events at ZeRO 3, and costs almost nothing on a CPU."""


@dataclass
class StepFigures:
    """The measurements of one step, which are the same on all ranks."""

    loss: float
    seconds: float
    """The step time of the slowest rank."""
    peaks: list[MemoryUsage]
    breakdown: Breakdown
    is_breakdown_estimated: bool
    is_skipped: bool
    """True if an fp16 overflow skipped the update. Early in a run, such a step has no optimizer state."""
    is_autotuned: bool
    """True if cuDNN benchmarked kernels in the step, which took time and memory that later steps will not."""

    @property
    def is_representative(self) -> bool:
        return not self.is_skipped and not self.is_autotuned


class StepMeasurer:
    """Call each method on all ranks: `start`, and then `finish` or `abort`."""

    def __init__(self, backend: Backend, meter: Meter) -> None:
        self._backend, self._meter, self._ranks = backend, meter, backend.ranks
        self._sampler = BreakdownSampler(_BREAKDOWN_PERIOD_SECONDS.get(backend.device.type, 0))
        self._hooks = ExitStack()
        self._first_step: FirstStepMemory | None = None
        self._is_timed, self._are_shapes_new = False, True
        self._started_at = 0.0
        device_bytes, *positions = self._ranks.gather([meter.device_bytes, *backend.position])
        self.device_bytes = [int(each) for each in device_bytes]
        """Each rank's part of its device's memory."""
        self._positions = [PipelinePosition(*map(int, each)) for each in zip(*positions, strict=True)]
        self.poll_reachable()

    def time_every_step(self) -> None:
        self._sampler = BreakdownSampler(period_seconds=0)

    def note_resize(self) -> None:
        self._are_shapes_new = True
        self._sampler.restart()

    def poll_reachable(self) -> None:
        """Update `reachable_bytes`, each rank's held plus available memory. `finish` also polls at times."""
        self._own_reachable_bytes, self._polled_at = self._meter.reachable_bytes(), time.perf_counter()
        [self.reachable_bytes] = self._ranks.gather([self._own_reachable_bytes])

    def start(self, near_bytes: float, within: AbstractContextManager[None], *, is_first: bool) -> None:
        """Start a step inside the context `within`. With `is_first`, also count its saved activations."""
        backend = self._backend
        self._is_timed, self._started_at = self._sampler.is_due(), time.perf_counter()
        self._hooks.enter_context(within)
        self._meter.start_step(near_bytes)
        self._first_step = None
        if is_first:
            measuring = measuring_first_step(backend.module, backend.optimizer, self._meter)
            self._first_step = self._hooks.enter_context(measuring)
        if self._is_timed:
            backend.timer.start(backend.untimed_part)

    def abort(self) -> None:
        """Remove the step's hooks. It may be called at any time, and on one rank alone."""
        self._backend.timer.stop()
        self._hooks.close()

    def finish(self, loss: SupportsFloat, *, is_full: bool) -> StepFigures:
        backend, meter = self._backend, self._meter
        self.abort()
        own_loss = float(loss)  # This is the only synchronisation with the device in a step.
        timing, now = backend.timer.read() if self._is_timed else (), time.perf_counter()
        if now - self._polled_at > POLL_SECONDS:
            self._own_reachable_bytes, self._polled_at = meter.reachable_bytes(), now
        own = own_loss, now - self._started_at, *meter.peak(), self._own_reachable_bytes
        flags = backend.was_skipped, self._are_shapes_new and meter.autotunes
        losses, times, totals, fragments, self.reachable_bytes, skipped, autotuned, *parts = (
            self._ranks.gather([*own, *flags, *timing])
        )
        self._are_shapes_new, seconds = False, max(times)
        if self._is_timed:
            timings = [Timing(*each) for each in zip(*parts, strict=True)]
            breakdown = breakdown_of(timings, self._positions, seconds, backend.sizes.accumulation)
        else:
            breakdown = self._sampler.estimate(seconds)
        peaks = [MemoryUsage(int(total), int(part)) for total, part in zip(totals, fragments, strict=True)]
        figures = StepFigures(
            sum(losses) / len(losses),
            seconds,
            peaks,
            breakdown,
            not self._is_timed,
            any(skipped),
            any(autotuned),
        )
        if self._is_timed and is_full and figures.is_representative:
            self._sampler.keep(breakdown, seconds)
        return figures

    def read_at_rest(self) -> list[MemoryUsage]:
        """Release the caches, and return what each rank then holds."""
        self._meter.release()
        totals, fragments = self._ranks.gather(self._meter.held())
        return [MemoryUsage(int(total), int(part)) for total, part in zip(totals, fragments, strict=True)]

    def memory_models(self, figures: StepFigures, own_samples: float) -> list[RankMemoryModel]:
        """Each rank's memory model, after a step that was started with `is_first`. Releases the caches."""
        assert self._first_step
        first, sizes = self._first_step, self._backend.sizes
        own = (
            first.saved_bytes / own_samples,
            self._backend.in_flight,
            first.gradient_bytes,
            first.later_peak_bytes,
        )
        rows = zip(*self._ranks.gather(own), self.read_at_rest(), figures.peaks, strict=True)
        return [
            RankMemoryModel(
                per_rank=sizes.per_rank,
                in_flight=int(in_flight),
                sample_bytes=sample_bytes,
                gradient_bytes=int(gradient_bytes),
                resting_bytes=resting.total_bytes,
                resting_fragment_bytes=resting.fragment_bytes,
                peaks={sizes.micro_batch: int(later_peak)},
                floors={sizes.micro_batch: int(later_peak) - peak.fragment_bytes},
                fragments={sizes.micro_batch: peak.fragment_bytes},
                provisional=sizes.micro_batch,
            )
            for sample_bytes, in_flight, gradient_bytes, later_peak, resting, peak in rows
        ]

"""Measuring one optimizer step on this rank, and gathering all ranks' figures in one collective."""

import math
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from itertools import accumulate, chain, pairwise

import numpy as np

from dsbatch.device.activations import FirstStepMemory, measuring_first_step
from dsbatch.device.meter import POLL_SECONDS, Meter
from dsbatch.monitor.backend import Backend, StepOutcome
from dsbatch.monitor.breakdown import BreakdownSampler, breakdown_of
from dsbatch.policy.by_samples import BySamples
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.padding import Padding
from dsbatch.policy.rank_buckets import RankBuckets
from dsbatch.policy.step_figures import ShapeFigures, StepFigures
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.records.step_breakdown import Timing

_BREAKDOWN_PERIOD_SECONDS = {"cuda": 8.0, "cpu": 0.25}
"""Timing a step's parts takes thousands of CUDA events at ZeRO 3, and costs almost nothing on a CPU."""


class StepMeasurer:
    """Call each method on all ranks: `start`, and then `finish` or `abort`."""

    def __init__(self, backend: Backend, meter: Meter) -> None:
        self._padding = Padding()
        self._uses_shapes = False
        self._held_bytes = 0
        self._pass_peak_bytes = 0
        self._backend, self._meter, self._ranks = backend, meter, backend.ranks
        self._sampler = BreakdownSampler(_BREAKDOWN_PERIOD_SECONDS.get(backend.device.type, 0))
        self._hooks = ExitStack()
        self._first_step: FirstStepMemory | None = None
        self._is_timed, self._are_shapes_new = False, True
        self._started_at = self._data_seconds = 0.0
        self.wants_to_stop = self.is_stopping = False
        """If any rank `wants_to_stop` at the end of a step, `is_stopping` becomes true on all."""
        rows = self._ranks.gather_array([meter.device_bytes, *backend.position, backend.in_flight]).astype(
            np.int64
        )
        self.device_bytes, self._positions = rows[0], rows[1:3]
        """Each rank's part of its device's memory."""
        self.most_in_flight = int(rows[3].max())
        self.buckets = RankBuckets(self._positions[0], self.device_bytes)
        self.poll_reachable()

    def time_every_step(self) -> None:
        self._sampler = BreakdownSampler(period_seconds=0)

    def note_resize(self) -> None:
        self._are_shapes_new = True
        self._sampler.restart()

    def note_padding(self, longest_sample: int, padded_length: int) -> None:
        """Report a micro-batch that this rank has collated."""
        self._padding = self._padding.after_batch(int(longest_sample), padded_length)

    def note_end_of_passes(self) -> None:
        if self._uses_shapes:
            self._pass_peak_bytes = self._meter.peak_bytes()

    def poll_reachable(self) -> None:
        """Update `reachable_bytes`, each rank's held plus available memory. `finish` also polls at times."""
        self._read_reachable()
        [self.reachable_bytes] = self._ranks.gather_array([self._own_reachable_bytes])

    def start(
        self,
        strategy: BySamples,
        near_bytes: float,
        within: AbstractContextManager[None],
        data_seconds: float,
        *,
        is_first: bool,
    ) -> None:
        """Start a step inside the context `within`. With `is_first`, also count its saved activations.

        `data_seconds` is the time that the step has already spent on its data.
        """
        backend, self._data_seconds = self._backend, data_seconds
        self._is_timed, self._started_at = self._sampler.is_due(), time.perf_counter() - data_seconds
        backend.metrics.clear()
        self._hooks.enter_context(within)
        self._meter.start_step(near_bytes)
        self._first_step = None
        if is_first:
            measuring = measuring_first_step(
                backend.module, backend.optimizer, self._meter, counts_saved=strategy.counts_saved_bytes
            )
            self._first_step = self._hooks.enter_context(measuring)
        if self._is_timed:
            backend.timer.start(backend.untimed_part)
        self._uses_shapes = strategy.uses_shapes
        if self._uses_shapes:
            self._held_bytes = self._meter.held_bytes()
            self._pass_peak_bytes = 0

    def abort(self) -> None:
        """Remove the step's hooks. It may be called at any time, and on one rank alone."""
        self._backend.timer.stop()
        self._hooks.close()

    def finish(self, outcome: StepOutcome, *, is_full: bool) -> StepFigures:
        backend, meter = self._backend, self._meter
        self.abort()
        own_loss = float(outcome.loss)  # This is the only synchronisation with the device in a step.
        timing = self._timing() if self._is_timed else ()
        now = time.perf_counter()
        if time.monotonic() - self._polled_at > POLL_SECONDS:
            self._read_reachable()
        peak = meter.peak()
        is_autotuned = (self._are_shapes_new and meter.autotunes) or outcome.has_captured
        pass_peak_bytes = self._pass_peak_bytes or peak.total_bytes
        maxima, peaks, [self.reachable_bytes, losses], timings, shapes, metrics = self._gather_sections(
            (now - self._started_at, outcome.was_skipped, is_autotuned, self.wants_to_stop),
            (peak.total_bytes, peak.floor_bytes),
            (self._own_reachable_bytes, own_loss),
            timing,
            (pass_peak_bytes, self._held_bytes, *self._padding) if self._uses_shapes else (),
            backend.metrics.own_values(),
        )
        seconds, skipped, autotuned, stopping = maxima.max(axis=1).tolist()
        self._are_shapes_new = False
        self.is_stopping = bool(stopping)
        if self._is_timed:
            parts = breakdown_of(timings, self._positions, seconds, backend.sizes.accumulation)
        else:
            parts = self._sampler.estimate(seconds)
        figures = StepFigures(
            float(losses.mean()) if np.isfinite(losses).all() else math.nan,
            seconds,
            peaks[0],
            self.buckets.usages(peaks),
            parts,
            is_breakdown_estimated=not self._is_timed,
            is_full=is_full,
            is_skipped=bool(skipped),
            is_autotuned=bool(autotuned),
            metrics=backend.metrics.means(metrics),
            shapes=self._shape_figures(shapes) if self._uses_shapes else None,
        )
        if self._is_timed and is_full and figures.is_representative:
            self._sampler.keep(parts, seconds)
        return figures

    def _gather_sections(self, *sections: Sequence[float]) -> list[np.ndarray]:
        """One all-gather for all sections. Each comes back with a row for each value and a column by rank."""
        gathered = np.ascontiguousarray(self._ranks.gather_array(list(chain(*sections))))
        return [gathered[start:end] for start, end in pairwise(accumulate(map(len, sections), initial=0))]

    def _read_reachable(self) -> None:
        self._own_reachable_bytes = self._meter.reachable_bytes()
        self._polled_at = time.monotonic()

    def _shape_figures(self, by_rank: np.ndarray) -> ShapeFigures:
        pass_peak_bytes, held_bytes = np.array(self.buckets.highest(by_rank[:2]))
        return ShapeFigures(pass_peak_bytes, held_bytes, Padding.of_all(by_rank[2:]))

    def _timing(self) -> Timing:
        timing = self._backend.timer.read()
        return timing._replace(data=timing.data + self._data_seconds)

    def read_at_rest(self) -> list[MemoryUsage]:
        """Release the caches, and return what each bucket's ranks then hold."""
        self._meter.release()
        held = self._meter.held()
        return self.buckets.usages(self._ranks.gather_array([held.total_bytes, held.floor_bytes]))

    def memory_models(self, figures: StepFigures, own_samples: float) -> list[RankMemoryModel]:
        """Each bucket's memory model, after a step that was started with `is_first`. Releases the caches."""
        assert self._first_step
        first, sizes = self._first_step, self._backend.sizes
        own = (
            first.saved_bytes / own_samples,
            self._backend.in_flight,
            first.gradient_bytes,
            first.later_peak_bytes,
        )
        highest = self.buckets.highest(self._ranks.gather_array(own))
        rows = zip(*highest, self.read_at_rest(), figures.peaks, self.buckets.names, strict=True)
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
                name=name,
                has_holes=self._meter.has_holes,
                is_cautious=self._backend.grows_by_prediction,
            )
            for sample_bytes, in_flight, gradient_bytes, later_peak, resting, peak, name in rows
        ]

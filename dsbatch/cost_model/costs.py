"""The time and memory of any range of layers as a pipeline stage, predicted from a profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dsbatch.batch import Sizes
from dsbatch.cost_model.optimizer_costs import POOLED_BYTES, update_costs
from dsbatch.cost_model.profile import Profile
from dsbatch.cost_model.schedule import Floats, finish_seconds, ticks
from dsbatch.job_files.settings import Settings
from dsbatch.job_files.syntax.document import lookup

Bounds = NDArray[np.int64]
"""The layer at which each stage starts, and where the last stops. It has a column for each set of cuts."""

_HEADROOM_OF_IDLE, _HEADROOM_ABOVE_IDLE, _HEADROOM_OF_ACTIVATIONS = 0.015, 0.05, 0.3


@dataclass(frozen=True)
class Correction:
    """What real steps take beyond the sum of their profiled components."""

    time_factor: float = 1.0
    runtime_bytes: float = 0.0
    """The memory of kernels, their caches and the engine itself."""
    slack: float = 0.3
    """The allocator's overhead on activations, as a fraction of their size."""
    churn: float = 0.0
    """The same overhead for gradients, which each micro-batch allocates again."""
    slowdowns: tuple[float, ...] = (1.0,)
    """By stage, its time for any layer relative to the fastest stage's. Lower bounds leave these out."""


class _Tables(NamedTuple):
    resting: Floats
    """The bytes held between steps."""
    passing: Floats
    """The extra bytes for weight gradients during forward and backward."""
    updating: Floats
    """The extra bytes during the optimizer's update."""
    kept: Floats
    """1 where the update is too large to reuse the activations' freed memory, so that the two add up."""
    waiting: Floats
    """The bytes for each micro-batch that is waiting for its backward pass."""


class Costs:
    """The costs at one choice of settings and sizes.

    A table has the figure for a stage of layers `start:stop` in row `start` and column `stop`.
    """

    def __init__(self, profile: Profile, settings: Settings, sizes: Sizes, correction: Correction) -> None:
        passes = profile.passes_of(settings)
        assert passes is not None
        self._profile, self._sizes, self._correction = profile, sizes, correction
        self._max_in_flight: dict[float, Floats] = {}
        self._update = update = update_costs(profile, settings, sizes.data_parallel)

        def at_size(table: Any) -> Floats:
            return interpolate(profile.micro_batches, table, sizes.micro_batch)

        forward, backward = at_size(passes.forward_seconds), at_size(passes.backward_seconds)
        deferred = np.zeros_like(backward)
        if passes.deferred_seconds:
            deferred = interpolate(profile.micro_batches, passes.deferred_seconds, sizes.per_rank)
        # The profile adds each gradient to an earlier one, which a step's first gradient does not need.
        backward = np.maximum(0, backward - (deferred == 0) * update.accumulate_seconds / sizes.accumulation)
        deferred = np.maximum(0, deferred - update.accumulate_seconds)
        self._deferred, self._is_deferring = _running(deferred), bool(passes.deferred_seconds)
        # The first and the last stage each load the micro-batch. A single stage loads it once.
        self._fetch = float(at_size(profile.fetch_seconds))
        self._forward, self._backward = _running(forward), _running(backward + update.pass_seconds)
        self._saved, self._workspace = at_size(passes.saved_bytes), at_size(passes.workspace_bytes)
        self._crossing = np.append(profile.input_bytes * sizes.micro_batch, at_size(passes.output_bytes))
        self._send = np.zeros_like(self._crossing)
        if profile.transfers:
            points = [(each.size_bytes, each.send_seconds) for each in profile.transfers]
            self._send[1:-1] = along(points, self._crossing[1:-1])
        # Clipping takes one norm over all stages, so each waits for the last before it updates.
        is_joint = lookup(profile.job, "gradient_clipping", default=1) or settings.precision != "fp32"
        alone = 0 if is_joint or settings.zero_stage else 1
        self._alone = _running(deferred + update.reduce_seconds + alone * update.update_seconds)
        self._joint = _running((1 - alone) * update.update_seconds)

    def step_seconds(self, bounds: Bounds) -> Floats:
        forward, backward = np.diff(self._forward[bounds], axis=0), np.diff(self._backward[bounds], axis=0)
        overhead = self._profile.overhead_of(len(forward))
        forward += overhead.micro_batch_seconds / 2
        backward += overhead.micro_batch_seconds / 2
        slowdowns = np.array(self._correction.slowdowns)[:, None]
        forward *= slowdowns
        backward *= slowdowns
        forward[0] += self._fetch
        forward[1:][-1:] += self._fetch
        finish = finish_seconds(forward, backward, self._send[bounds[1:-1]], self._sizes.accumulation)
        reduced = (finish + slowdowns * np.diff(self._alone[bounds], axis=0)).max(axis=0)
        updated = reduced + (slowdowns * np.diff(self._joint[bounds], axis=0)).max(axis=0)
        step: Floats = self._correction.time_factor * (updated + overhead.step_seconds)
        return step

    def seconds_with(self, cuts: Sequence[int]) -> float:
        return float(self.step_seconds(np.array([0, *cuts, len(self._saved)])[:, None])[0])

    def compute_seconds(self, cuts: Sequence[int]) -> Floats:
        """Each stage's time for a step's forward and backward passes, as profiled."""
        running = self._sizes.accumulation * (self._forward + self._backward) + self._deferred
        return np.diff(running[[0, *cuts, -1]])

    def ticks(self, stages: int) -> int:
        return stages * ticks(stages, self._sizes.accumulation)

    def least_seconds(self, stages: int) -> Floats:
        """The table of lower bounds on the step time of any pipeline that has that stage."""
        overhead = self._profile.overhead_of(stages)
        sends = 2 * (self._send[:, None] + self._send) + overhead.micro_batch_seconds
        own = self._sizes.accumulation * (_spans(self._forward + self._backward) + sends)
        after = np.maximum(self._backward[:, None], _spans(self._alone))
        joint = np.maximum(_spans(self._joint), self._joint[-1] / stages) + overhead.step_seconds
        learns = _spans(_running(self._profile.trainable)) > 0
        return np.where(
            learns, self._correction.time_factor * (self._forward[:, None] + own + after + joint), np.inf
        )

    def in_flight(self, stage: int, stages: int) -> int:
        return min(stages - stage, self._sizes.accumulation)

    def peak_bytes(self, in_flight: Any, where: Any = ...) -> Floats:
        """The table of peaks for a stage with `in_flight` micro-batches, or only its entries `where`."""
        resting, passing, updating, kept, _ = (table[where] for table in self._memory)
        activations = self.activation_bytes(in_flight, where)
        peak: Floats = resting + np.maximum(passing + activations, updating + kept * activations)
        return peak + self._correction.slack * activations

    def activation_bytes(self, in_flight: Any, where: Any = ...) -> Floats:
        held, running = self._memory.waiting[where], self._running_bytes[where]
        activations: Floats = (in_flight - 1) * held + running
        return activations

    def headroom_bytes(self, in_flight: Any, where: Any = ...) -> Floats:
        """The headroom that a predicted peak needs below the budget to count as fitting."""
        idle, activations = self._profile.idle_bytes, self.activation_bytes(in_flight, where)
        above_idle = self.peak_bytes(in_flight, where) - idle
        return (
            _HEADROOM_OF_IDLE * idle
            + _HEADROOM_ABOVE_IDLE * above_idle
            + _HEADROOM_OF_ACTIVATIONS * activations
        )

    def stage_bytes(self, cuts: Sequence[int]) -> tuple[Floats, Floats]:
        """Each stage's peak, and its headroom."""
        where, holding = self.stages_of(cuts)
        return self.peak_bytes(holding, where), self.headroom_bytes(holding, where)

    def stages_of(self, cuts: Sequence[int]) -> tuple[Any, Any]:
        """The stages' indices into a table, and the number of micro-batches that each has in flight."""
        holding = np.minimum(np.arange(len(cuts) + 1, 0, -1), self._sizes.accumulation)
        return (np.array([0, *cuts]), np.array([*cuts, len(self._saved)])), holding

    def max_in_flight(self, budget: float) -> Floats:
        """The table of how many micro-batches a stage can have in flight under `budget`, with headroom."""
        if budget not in self._max_in_flight:
            resting, passing, updating, kept, held = self._memory
            idle, slack = self._profile.idle_bytes, self._correction.slack
            left = (budget - (1 + _HEADROOM_OF_IDLE) * idle) / (1 + _HEADROOM_ABOVE_IDLE) + idle - resting
            rate = slack + _HEADROOM_OF_ACTIVATIONS / (1 + _HEADROOM_ABOVE_IDLE)
            activations = np.minimum((left - passing) / (1 + rate), (left - updating) / (kept + rate))
            self._max_in_flight[budget] = 1 + (activations - self._running_bytes) / np.maximum(held, 1)
        return self._max_in_flight[budget]

    @cached_property
    def _running_bytes(self) -> Floats:
        """The table of the running micro-batch's peak memory, without the weight gradients."""
        saved = _running(self._saved)
        scratch = np.maximum(0, self._workspace - self._update.gradient_bytes)
        # The engine keeps two copies of a stage's input, and a buffer for each direction.
        buffers = 3 * self._crossing[:, None] + self._crossing
        running: Floats = _highest(saved[1:] + scratch) - saved[:, None] + buffers
        return running

    @cached_property
    def _memory(self) -> _Tables:
        update, saved = self._update, _running(self._saved)
        resting = self._profile.idle_bytes + self._correction.runtime_bytes + update.bucket_bytes
        gradients = _running(update.pass_bytes)
        # A layer's new gradient exists at the same time as the accumulated one.
        if self._sizes.accumulation > 1 or self._is_deferring:
            passing = _spans(gradients) + _highest(saved[1:] + self._workspace) - saved[:, None]
        else:  # Gradients are allocated as activations are freed.
            passing = _highest(saved[1:] + self._workspace - gradients[1:]) - saved[:, None] + gradients
        scratch = np.maximum(0, self._workspace - update.gradient_bytes)
        passing -= _highest(saved[1:] + scratch) - saved[:, None]
        extra = np.maximum(_highest(update.workspace_bytes), _spans(_running(update.flat_bytes)))
        churned = self._correction.churn * update.churned_bytes
        return _Tables(
            resting=resting + _spans(_running(update.resting_bytes + churned)),
            passing=passing,
            updating=_spans(gradients) + extra,
            kept=(extra > POOLED_BYTES).astype(np.float64),
            waiting=_spans(saved) + 2 * self._crossing[:, None],
        )


def interpolate(sizes: Sequence[int], table: Any, size: int) -> Floats:
    """Interpolate the last axis of `table` linearly at `size`, or extrapolate from the nearest two sizes."""
    values = np.asarray(table, dtype=np.float64)
    if len(sizes) == 1:
        return values[..., 0] * max(1.0, size / sizes[0])
    right = min(max(int(np.searchsorted(sizes, size)), 1), len(sizes) - 1)
    low, high = values[..., right - 1], values[..., right]
    way = (size - sizes[right - 1]) / (sizes[right] - sizes[right - 1])
    found: Floats = low + way * (high - low)
    # Noise must not turn into a trend outside the measured range.
    return np.maximum(found, high) if way > 1 else np.clip(found, low / 2, low) if way < 0 else found


def along(points: Sequence[tuple[int, float]], amounts: Floats) -> Floats:
    """Interpolate the seconds for `amounts` in bytes. Past the last point, they grow in proportion."""
    sizes, seconds = zip(*points, strict=True)
    found: Floats = np.interp(amounts, sizes, seconds) * np.maximum(1, amounts / sizes[-1])
    return found


def _running(values: Any) -> Floats:
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def _spans(running: Floats) -> Floats:
    return running - running[:, None]


def _highest(values: Floats) -> Floats:
    """The table of the largest of `values[start:stop]`."""
    layers = np.arange(len(values) + 1)
    spread = np.where(layers > layers[:, None], np.append(0.0, values), values.min())
    highest: Floats = np.maximum.accumulate(spread, axis=1)
    return highest

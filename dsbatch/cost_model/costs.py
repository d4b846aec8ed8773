"""The time and memory of any range of layers as a pipeline stage, predicted from a profile."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsbatch.batch import Sizes
from dsbatch.cost_model.optimizer_costs import POOLED_BYTES, update_costs
from dsbatch.cost_model.profile import Profile
from dsbatch.cost_model.schedule import Floats, finish_seconds, ticks
from dsbatch.cost_model.stage_memory import StageMemory
from dsbatch.cost_model.tables import Positions, highest, running, spans
from dsbatch.job_files.settings import Settings
from dsbatch.job_files.syntax.document import lookup

Bounds = NDArray[np.int64]
"""The layer at which each stage starts, and where the last stops. It has a column for each set of cuts."""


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


class Costs:
    """The costs at one choice of settings and sizes."""

    def __init__(self, profile: Profile, settings: Settings, sizes: Sizes, correction: Correction) -> None:
        passes = profile.passes_of(settings)
        assert passes is not None
        self._profile, self._sizes, self._correction = profile, sizes, correction
        self.layers = len(profile.weights)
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
        self._deferred, self._is_deferring = running(deferred), bool(passes.deferred_seconds)
        # The first and the last stage each load the micro-batch. A single stage loads it once.
        self._fetch = float(at_size(profile.fetch_seconds))
        self._forward, self._backward = running(forward), running(backward + update.pass_seconds)
        self._saved, self._workspace = at_size(passes.saved_bytes), at_size(passes.workspace_bytes)
        self._crossing = np.append(profile.input_bytes * sizes.micro_batch, at_size(passes.output_bytes))
        self._send = np.zeros_like(self._crossing)
        if profile.transfers:
            points = [(each.size_bytes, each.send_seconds) for each in profile.transfers]
            self._send[1:-1] = along(points, self._crossing[1:-1])
        # Clipping takes one norm over all stages, so each waits for the last before it updates.
        is_joint = lookup(profile.job, "gradient_clipping", default=1) or settings.precision != "fp32"
        alone = 0 if is_joint or settings.zero_stage else 1
        self._alone = running(deferred + update.reduce_seconds + alone * update.update_seconds)
        self._joint = running((1 - alone) * update.update_seconds)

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
        return float(self.step_seconds(np.array([0, *cuts, self.layers])[:, None])[0])

    def compute_seconds(self, cuts: Sequence[int]) -> Floats:
        """Each stage's time for a step's forward and backward passes, as profiled."""
        totals = self._sizes.accumulation * (self._forward + self._backward) + self._deferred
        return np.diff(totals[[0, *cuts, -1]])

    def ticks(self, stages: int) -> int:
        return stages * ticks(stages, self._sizes.accumulation)

    def least_seconds(self, stages: int, positions: Positions) -> Floats:
        """The table of lower bounds on the step time of any pipeline that has that stage."""
        overhead = self._profile.overhead_of(stages)
        forward = self._forward[positions]
        backward = self._backward[positions]
        send = self._send[positions]
        sends = 2 * (send[:, None] + send) + overhead.micro_batch_seconds
        passes = self._sizes.accumulation * (spans(forward + backward) + sends)
        after = np.maximum(backward[:, None], spans(self._alone[positions]))
        joint = np.maximum(spans(self._joint[positions]), self._joint[-1] / stages) + overhead.step_seconds
        learns = spans(running(self._profile.trainable)[positions]) > 0
        seconds = self._correction.time_factor * (forward[:, None] + passes + after + joint)
        return np.where(learns, seconds, np.inf)

    def in_flight(self, stages: int) -> list[int]:
        """The number of micro-batches whose activations each stage holds at once."""
        return [min(stages - stage, self._sizes.accumulation) for stage in range(stages)]

    def stage_bytes(self, cuts: Sequence[int]) -> tuple[Floats, Floats]:
        """Each stage's peak, and its headroom."""
        memory = self.memory(np.array([0, *cuts, self.layers]))
        in_flight = np.array(self.in_flight(len(cuts) + 1))
        stages = np.arange(len(in_flight))
        where = stages, stages + 1
        return memory.peak_bytes(in_flight, where), memory.headroom_bytes(in_flight, where)

    def memory(self, positions: Positions) -> StageMemory:
        update = self._update
        saved = running(self._saved)
        gradients = running(update.pass_bytes)
        crossing = self._crossing[positions]

        def peak_above_start(extra: Floats) -> Floats:
            """The most that a pass holds, if each layer takes `extra` beside the saved activations."""
            return highest(saved[1:] + extra, positions) - saved[positions, None]

        without_gradients = peak_above_start(np.maximum(0, self._workspace - update.gradient_bytes))
        # A layer's new gradient exists at the same time as the accumulated one.
        if self._sizes.accumulation > 1 or self._is_deferring:
            with_gradients = spans(gradients[positions]) + peak_above_start(self._workspace)
        else:  # Gradients are allocated as activations are freed.
            with_gradients = peak_above_start(self._workspace - gradients[1:]) + gradients[positions]
        update_workspace = np.maximum(
            highest(update.workspace_bytes, positions), spans(running(update.flat_bytes)[positions])
        )
        base = self._profile.idle_bytes + self._correction.runtime_bytes + update.bucket_bytes
        weights = running(update.resting_bytes + self._correction.churn * update.churned_bytes)
        return StageMemory(
            idle_bytes=self._profile.idle_bytes,
            slack=self._correction.slack,
            resting=base + spans(weights[positions]),
            passing=with_gradients - without_gradients,
            updating=spans(gradients[positions]) + update_workspace,
            kept=(update_workspace > POOLED_BYTES).astype(np.float64),
            # The engine keeps two copies of a stage's input, and a buffer for each direction.
            running=without_gradients + 3 * crossing[:, None] + crossing,
            waiting=spans(saved[positions]) + 2 * crossing[:, None],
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

"""Correcting the cost model by comparing its predictions with the real steps in the profile."""

import math
from dataclasses import replace

import numpy as np

from dsbatch.batch import Sizes
from dsbatch.cost_model.costs import Correction, Costs
from dsbatch.cost_model.profile import CalibrationRun, Profile
from dsbatch.cost_model.schedule import Floats
from dsbatch.units import MIB

# For `runtime_bytes`, `slack` and `churn`: the minimum that is assumed, and how far real steps are likely to
# raise it.
# The CPU's values are fitted to ResNet18 and VGG11 under glibc. CUDA's are low on purpose, so that the real
# steps determine them.
_LEAST = {"cpu": (30 * MIB, 0.15, 0.8), "cuda": (100 * MIB, 0.1, 0.0)}
_SPREAD = {"cpu": (15 * MIB, 0.15, 0.3), "cuda": (500 * MIB, 0.3, 0.3)}
_PEAK_NOISE_BYTES = 15 * MIB
_TIME_NOISE = 0.1


def correction_of(profile: Profile) -> Correction:
    """Fit a correction. The real runs are short and underestimate peaks, so they can only raise memory."""
    least, spread = np.array(_LEAST[profile.device]), np.array(_SPREAD[profile.device])
    assumed = Correction(1.0, *least)
    if not profile.runs:
        return assumed

    def peaks(terms: Floats) -> Floats:
        correction = Correction(1.0, *terms)
        return np.concatenate(
            [_costs(profile, run, correction).stage_bytes(run.cuts)[0] for run in profile.runs]
        )

    by_stage = [np.reshape(run.peak_bytes, (len(run.cuts) + 1, -1)).max(axis=1) for run in profile.runs]
    expected = peaks(least)
    effects = np.column_stack([peaks(least + step) - expected for step in np.diag(spread)])
    ridge = effects.T @ effects + _PEAK_NOISE_BYTES**2 * np.eye(len(least))
    moves = np.linalg.solve(ridge, effects.T @ (np.concatenate(by_stage) - expected))
    return replace(
        Correction(1.0, *(least + spread * np.maximum(0, moves))), time_factor=_time_factor(profile, assumed)
    )


def _time_factor(profile: Profile, assumed: Correction) -> float:
    """The ratio of measured to predicted step time. Half of a small gap is attributed to the run's noise."""
    run = profile.runs[-1]
    gap = math.log(run.seconds_per_step / _costs(profile, run, assumed).seconds_with(run.cuts))
    return math.exp(gap - math.copysign(min(abs(gap) / 2, _TIME_NOISE), gap))


def _costs(profile: Profile, run: CalibrationRun, correction: Correction) -> Costs:
    sizes = Sizes(run.micro_batch, run.accumulation, profile.gpus // (len(run.cuts) + 1))
    return Costs(profile, profile.settings, sizes, correction)

from dataclasses import replace

import pytest

from dsbatch.batch import Sizes
from dsbatch.cost_model.costs import interpolate
from dsbatch.cost_model.planner import Planner
from dsbatch.cost_model.profile import CalibrationRun
from dsbatch.records.candidates import Candidate
from dsbatch.records.pareto import choose
from dsbatch.units import GIB, MIB
from tests.cost_model.profiles import SIZES, made_up


def predict(profile, stages, sizes, **options):
    return Planner(profile, [8 * GIB] * stages * sizes.data_parallel).predict(stages, sizes, **options)


def test_one_rank_takes_the_sum_of_its_parts():
    profile = made_up()
    passes = profile.passes[0]
    one_pass = sum(row[1] for row in passes.forward_seconds + passes.backward_seconds)
    update = sum(layer.update_seconds - layer.accumulate_seconds for layer in profile.weights)
    expected = 4 * (one_pass + profile.fetch_seconds[1] + 1e-3) + update + 5e-3
    assert predict(profile, 1, Sizes(8, 4, 1)).seconds_per_step == pytest.approx(expected)


@pytest.mark.parametrize(("size", "expected"), [(8, 4), (36, 11), (128, 34), (1, 2.833)])
def test_a_size_that_was_not_profiled_keeps_the_fixed_cost(size, expected):
    assert interpolate(SIZES, [3, 4, 18], size) == pytest.approx(expected, abs=1e-3)


def test_a_longer_pipeline_makes_the_first_stage_hold_more():
    short, long = (predict(made_up(), len(cuts) + 1, Sizes(8, 8, 1), cuts=cuts) for cuts in ([2], [2, 4]))
    saved = sum(row[1] for row in made_up().passes[0].saved_bytes[:2])
    assert saved <= long.peak_bytes[0] - short.peak_bytes[0] <= 1.3 * saved


def test_real_steps_correct_the_sum():
    profile = made_up()
    plain = predict(profile, 2, Sizes(8, 2, 1), cuts=[3])
    run = CalibrationRun(
        [3], 8, 2, 2 * plain.seconds_per_step, [peak + 600 * MIB for peak in plain.peak_bytes]
    )
    corrected = predict(replace(profile, runs=[run], device="cuda"), 2, Sizes(8, 2, 1), cuts=[3])
    assert corrected.seconds_per_step == pytest.approx(run.seconds_per_step, rel=0.1)
    assert corrected.peak_bytes == pytest.approx(run.peak_bytes, rel=0.05)


def test_channels_last_goes_to_the_layers_that_gain_and_the_fused_update_on_top():
    profile = made_up()
    plain, channels_last = profile.passes[:2]
    slowed = channels_last.forward_seconds[:4] + [
        [9 * time for time in row] for row in plain.forward_seconds[4:]
    ]
    fused = [replace(layer, update_seconds=0) for layer in profile.weights]
    profile = replace(
        profile, passes=[plain, replace(channels_last, forward_seconds=slowed)], fused_weights=fused
    )
    fastest = choose(Planner(profile, [8 * GIB]).plan([Candidate(1, 8, 8)])).fastest
    assert fastest.options == {"dsbatch.channels_last": 4, "optimizer.params.fused": True}

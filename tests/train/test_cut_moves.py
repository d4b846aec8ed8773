"""The cut policy on a simulated pipeline, whose true costs are the planner's under other stage speeds."""

import math
import random
from dataclasses import replace

import pytest

from dsbatch.batch import Sizes
from dsbatch.cost_model.calibration import correction_of
from dsbatch.cost_model.costs import Costs
from dsbatch.cost_model.planner import Planner
from dsbatch.records.run import Step
from dsbatch.train.cut_moves import CutMove, CutState
from dsbatch.units import GIB, MIB
from tests.cost_model.profiles import made_up

CHOICES = [2, 4, 8, 16, 32, 64]
AMPLE = [8 * GIB] * 2


def sizes_of(micro_batch):
    return Sizes(micro_batch, 64 // micro_batch, 1)


def best(profile, budgets, slowdowns=(), cuts=None):
    planner = Planner(profile, budgets, slowdowns)
    found = [planner.predict(len(budgets), sizes_of(size), cuts=cuts) for size in CHOICES]
    return sorted((each for each in found if each.fits), key=lambda each: each.seconds_per_step)


def run(
    profile, cuts, steps, budgets_at=lambda _: AMPLE, slowdowns_at=lambda *_: (1, 1), noise=0.0, end=math.inf
):
    """The moves by step, and the last cuts. The micro-batch is the fastest that fits at the cuts."""
    state, moves, draw = CutState(profile, cuts, sizes_of(8)), {}, random.Random(0)
    for step in range(steps):
        budgets = budgets_at(step)
        now = state.conditions(budgets)
        if step and not state.is_settled(step, now):
            fitting = [each.micro_batch for each in best(profile, budgets, cuts=state.cuts)]
            state, move = state.decide(step, end - step, now, CHOICES, fitting)
            if move:
                state, moves[step] = state.after(step, move, now), move
        slowdowns = slowdowns_at(step, state.cuts)
        truth = best(profile, budgets, slowdowns, state.cuts)[0]
        sizes = sizes_of(truth.micro_batch)
        compute = Costs(profile, profile.settings, sizes, correction_of(profile)).compute_seconds(state.cuts)
        compute = [
            each * by * draw.lognormvariate(0, noise) for each, by in zip(compute, slowdowns, strict=True)
        ]
        figures = truth.seconds_per_step, 64, 64, sizes.micro_batch, sizes.accumulation, 1, truth.peak_bytes
        state = state.observe(Step(step, 0, 1.0, 0.1, *figures, budgets, split_seconds={"compute": compute}))
    return moves, state.cuts


def regret(profile, cuts, budgets=AMPLE, slowdowns=(1, 1)):
    ours, fastest = (best(profile, budgets, slowdowns, each)[0].seconds_per_step for each in (cuts, None))
    return ours / fastest


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("start", [[1], [1, 3]])
def test_bad_cuts_come_within_5_percent_of_the_best_by_step_20(seed, start):
    profile, stages = made_up(seed, layers=12), len(start) + 1
    budgets, even = [8 * GIB] * stages, (1,) * stages
    moves, cuts = run(profile, start, 20, lambda _: budgets, lambda *_: even)
    assert len(moves) == 1
    assert regret(profile, cuts, budgets, even) < 1.05


def test_the_cut_follows_a_rank_that_slows_down_and_recovers():
    profile = made_up(layers=12)
    start = best(profile, AMPLE)[0].cuts
    moves, cuts = run(profile, start, 60, slowdowns_at=lambda step, _: (1, 3 if 10 <= step < 30 else 1))
    assert 10 < min(moves) <= 14
    assert regret(profile, moves[max(step for step in moves if step < 30)].cuts, slowdowns=(1, 3)) < 1.05
    assert regret(profile, cuts) < 1.05


def test_two_slow_steps_and_noise_move_nothing():
    profile = made_up(layers=12)
    start = best(profile, AMPLE)[0].cuts
    moves, _ = run(
        profile, start, 200, slowdowns_at=lambda step, _: (1, 5 if step % 20 < 2 else 1), noise=0.1
    )
    assert not moves


def test_noise_sets_off_few_searches_and_a_late_slowdown_is_still_followed(monkeypatch):
    profile, searches, decide = made_up(layers=12), [], CutState.decide
    monkeypatch.setattr(CutState, "decide", lambda *given: searches.append(given[1]) or decide(*given))
    start = best(profile, AMPLE)[0].cuts
    moves, _ = run(profile, start, 220, slowdowns_at=lambda step, _: (1, 3 if step >= 200 else 1), noise=0.07)
    assert sum(step < 200 for step in searches) < 30
    assert 200 < min(moves) <= 206


def test_a_profile_that_always_favours_the_other_cut_causes_few_moves():
    profile = made_up(layers=12)
    [cut] = best(profile, AMPLE)[0].cuts
    moves, _ = run(profile, [cut], 400, slowdowns_at=lambda _, cuts: (1, 1.8) if cuts <= [cut] else (1.8, 1))
    assert 2 <= len(moves) <= 5


def test_a_tight_budget_moves_layers_off_its_rank_before_the_step():
    profile = made_up(layers=12)
    start = best(profile, AMPLE)[0]
    tight = [profile.idle_bytes + 100 * MIB, 8 * GIB]
    moves, _ = run(profile, start.cuts, 30, lambda step: tight if 10 <= step < 20 else AMPLE)
    assert list(moves) == [10, 20]
    assert moves[10].cuts < start.cuts == moves[20].cuts
    assert regret(profile, moves[10].cuts, tight) < 1.05


def test_where_nothing_fits_with_headroom_the_cuts_with_the_lowest_peak_are_taken_once():
    profile = made_up(layers=12)
    planner = Planner(profile, AMPLE)
    peaks = {cut: planner.predict(2, sizes_of(2), cuts=[cut]).highest_peak_bytes for cut in range(1, 12)}
    state = CutState(profile, [max(peaks, key=peaks.get)], sizes_of(8))
    now = state.conditions([min(peaks.values())] * 2)
    state, move = state.decide(5, 100, now, CHOICES, [])
    assert move.cuts == [min(peaks, key=peaks.get)]
    assert not state.after(5, move._replace(cuts=state.cuts), now).decide(6, 100, now, CHOICES, [])[1]


def having_peaked(state, micro_batch, peaks, budgets):
    sizes = sizes_of(micro_batch)
    return state.observe(
        Step(0, 0, 1.0, 0.1, 1.0, 64, 64, micro_batch, sizes.accumulation, 1, peaks, budgets)
    )


def at_the_limit():
    """A profile of equal layers, and a budget that its best cut, 6, just misses at the smallest size."""
    profile = made_up(layers=12)
    equal = [replace(profile.weights[0], parameter_bytes=MIB, optimizer_bytes=MIB, gradient_bytes=MIB)] * 12
    passes = profile.passes_of(profile.settings)
    flat = {name: [[1000] * len(profile.micro_batches)] * 12 for name in ("saved_bytes", "workspace_bytes")}
    profile = replace(profile, weights=equal, passes=[replace(passes, **flat)])
    return profile, Planner(profile, AMPLE).predict(2, sizes_of(2), cuts=[6]).highest_peak_bytes - 1


def test_where_nothing_is_predicted_to_fit_cuts_that_were_measured_to_fit_are_taken():
    profile, budget = at_the_limit()
    state = having_peaked(CutState(profile, [9], sizes_of(8)), 8, [budget - 20 * MIB] * 2, AMPLE)
    state = state.after(1, CutMove([2], 8, ""), state.conditions(AMPLE))
    move = state.decide(2, 100, state.conditions([budget] * 2), CHOICES, [])[1]
    assert (move.cuts, move.micro_batch) == ([9], 8)


def test_a_guess_that_exceeds_the_budget_at_the_smallest_size_is_followed_by_others_and_none_twice():
    profile, budget = at_the_limit()
    budgets, state, tried = [budget] * 2, CutState(profile, [2], sizes_of(8)), []
    for step in range(20):
        now = state.conditions(budgets)
        assert not state.is_settled(step, now)
        state, move = state.decide(step, 100, now, CHOICES, [])
        if not move:
            break
        tried += move.cuts
        state = having_peaked(state.after(step, move, now), 2, [budget, budget + MIB], budgets)
    assert tried[1] > tried[0]  # The last rank was over, and gives layers away.
    assert len(set(tried)) == len(tried) < 12


@pytest.mark.parametrize(("error", "is_heeded"), [(0.015, False), (0.06, True)])
def test_only_a_large_error_of_the_profile_sways_the_guess(error, is_heeded):
    profile, budget = at_the_limit()
    first, last = Planner(profile, AMPLE).predict(2, sizes_of(64), cuts=[2]).peak_bytes
    state = CutState(profile, [2], sizes_of(64))
    now = state.conditions([budget] * 2)
    exact, higher = (
        having_peaked(state, 64, [first + int(excess * budget), last], [budget] * 2) for excess in (0, error)
    )
    assert exact.decide(1, 100, now, CHOICES, [])[1].cuts == [6]
    move = higher.decide(1, 100, now, CHOICES, [])[1]
    assert ((move.cuts if move else state.cuts) < [6]) == is_heeded


def test_a_step_over_budget_sets_off_a_search_for_cuts():
    profile, budget = at_the_limit()
    state, budgets = CutState(profile, [6], sizes_of(2)), [budget] * 2
    now = state.conditions(budgets)
    state, _ = state.decide(1, 100, now, CHOICES, [2])
    assert having_peaked(state, 2, budgets, budgets).is_settled(2, now)
    assert not having_peaked(state, 2, [budget, budget + 1], budgets).is_settled(2, now)


def test_a_move_that_the_last_steps_cannot_repay_is_not_made():
    profile = made_up(layers=12)
    assert not run(profile, [1], 7, end=7)[0]
    assert run(profile, [1], 7, end=70)[0]


def test_a_move_is_not_begun_if_the_copy_of_zeros_state_would_not_fit():
    profile = made_up(layers=12)
    heavy = [replace(each, parameter_bytes=100 * MIB) for each in profile.weights]
    profile, budgets = replace(profile, weights=heavy), [2 * GIB, 3 * GIB]
    sharded = replace(profile, job=profile.job | {"zero_optimization": {"stage": 1}})
    assert run(profile, [1], 10, lambda _: budgets)[0]
    assert not run(sharded, [1], 10, lambda _: budgets)[0]


def test_a_rank_whose_speed_keeps_changing_causes_one_move_in_20_steps_at_most():
    profile = made_up(layers=12)
    moves, _ = run(profile, [1], 200, slowdowns_at=lambda step, _: (1, 3 if step % 12 < 6 else 1))
    assert 3 <= len(moves) <= 3 + 200 / 20

import random
from itertools import combinations, pairwise

import pytest

from dsbatch.batch import Sizes
from dsbatch.cost_model.costs import Correction, Costs
from dsbatch.cost_model.cuts import best_cuts, check_cuts, check_stages, quick_cuts
from dsbatch.errors import DsbatchError
from dsbatch.units import MIB
from tests.cost_model.profiles import made_up


def case(seed):
    """Costs, budgets, and by brute force the time of all cuts that fit."""
    draw = random.Random(seed)
    profile, stages = made_up(seed, layers=9, clipping=draw.choice([0, 1])), draw.randint(2, 4)
    sizes = Sizes(draw.choice([2, 5, 16, 64]), draw.choice([1, 2, 8]), draw.choice([1, 2]))
    costs = Costs(profile, profile.settings, sizes, Correction(1.1, 30 * MIB, 0.2, 0.5))
    budgets = [draw.randint(850, 2500) * MIB for _ in range(stages)]
    fitting = {
        cuts: costs.seconds_with(cuts)
        for cuts in combinations(range(1, 9), stages - 1)
        if all(any(profile.trainable[start:stop]) for start, stop in pairwise([0, *cuts, 9]))
        and all(sum(costs.stage_bytes(cuts)) <= budgets)
    }
    return costs, budgets, fitting


def test_no_other_cuts_that_fit_give_a_shorter_step():
    outcomes = set()
    for seed in range(120):
        costs, budgets, fitting = case(seed)
        chosen = best_cuts(costs, budgets, 1e7)
        outcomes.add(bool(fitting))
        assert chosen.gap == (0 if fitting else None), seed
        if fitting:
            assert fitting[tuple(chosen.cuts)] == pytest.approx(min(fitting.values())), seed
    assert outcomes == {False, True}


def test_a_search_that_is_cut_short_states_how_much_it_may_have_missed():
    for seed in range(120):
        costs, budgets, fitting = case(seed)
        if fitting:
            chosen = best_cuts(costs, budgets, 1)
            assert tuple(chosen.cuts) in fitting
            assert chosen.seconds * (1 - chosen.gap) <= min(fitting.values()) * (1 + 1e-6), seed


@pytest.mark.parametrize(("cuts", "message"), [([3], "from 1 to 2"), ([1, 2], r"Stage 1 \(layers 1 to 1\)")])
def test_cuts_that_cannot_work(cuts, message):
    with pytest.raises(DsbatchError, match=message):
        check_cuts([True, False, True], cuts)


def test_each_stage_needs_a_trainable_layer():
    with pytest.raises(DsbatchError, match="too few"):
        check_stages([True, False, True], 3)


@pytest.mark.parametrize("seed", range(12))
def test_the_quick_search_of_a_deep_model_fits_and_is_nearly_as_fast(seed):
    draw = random.Random(seed)
    profile = made_up(seed, layers=400)
    stages = draw.randint(2, 5)
    costs = Costs(profile, profile.settings, Sizes(2, 8, 1), Correction())
    even = [400 * stage // stages for stage in range(1, stages)]
    budgets = [need * draw.uniform(0.9, 1.4) for need in sum(costs.stage_bytes(even))]
    best = best_cuts(costs, budgets, 1e7)
    quick = quick_cuts(costs, budgets, 1e7, even)
    assert all(sum(costs.stage_bytes(quick.cuts)) <= budgets) == (best.gap is not None)
    assert quick.seconds <= 1.01 * best.seconds

"""Regrouping by tokens, against jobs whose true peaks and times depend on the data."""

from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.padding import Padding
from dsbatch.policy.regrouping import regroup
from dsbatch.policy.shape_model import ShapeModel
from dsbatch.policy.tokens import TokenState

RESTING = 10**9
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=40)


def lengths_of(random, count=64, rare=0.0):
    lengths = random.lognormal(np.log(48), 0.8, count).clip(4, 384).astype(int)
    lengths[random.rand(count) < rare] = 40 * 48
    return lengths


def shapes_of(grouping, lengths, ranks):
    """By rank and slot. A placeholder is the shortest sample."""
    groups = (grouping.micro_batches(rank) for rank in range(ranks))
    return [[(len(each) or 1, lengths[each].max(initial=lengths.min())) for each in own] for own in groups]


def run(steps, budget_at, memory=(0, 1, 0), overhead=100, in_flight=1, rare=0.0, seed=0, noise=0.0):
    """Yields each step's state, lengths, true peak and time. `memory` is fixed, per token, and per square."""
    random, state, model = np.random.RandomState(seed), TokenState(2, 2), None
    for step in range(steps):
        lengths = lengths_of(random, rare=rare)
        state = state.decide(step, lengths, model, [budget_at(step)] * 2)
        shapes = np.array(shapes_of(state.grouping, lengths, 2))
        tokens = shapes.prod(axis=2)
        each = memory[1] * tokens + memory[2] * tokens * shapes[..., 1]
        peaks = RESTING + memory[0] + np.array([np.convolve(own, np.ones(in_flight)).max() for own in each])
        seconds = (overhead + tokens.max(axis=0)).sum() * random.lognormal(0, noise)
        yield state, lengths, peaks.max(), seconds
        resting = np.full(2, RESTING)
        model = model or ShapeModel(np.zeros(2, int), resting)
        model = model.after_step(state.grouping.loads(), peaks, resting, in_flight)
        state = state.observe(seconds)


@seeded
@given(st.integers(1, 200), st.sampled_from([1, 2, 3, 4, 5, 8, 12]), st.integers(1, 3000), st.integers(0, 99))
def test_a_grouping_has_each_sample_once_and_keeps_to_the_budget(count, ranks, budget, seed):
    lengths = lengths_of(np.random.RandomState(seed), count, 0.01)
    grouping = regroup(lengths, budget // lengths, ranks, budget / 8)
    groups = [grouping.micro_batches(rank) for rank in range(ranks)]
    assert sorted(chain(*chain(*groups))) == list(range(count)) and len(set(map(len, groups))) == 1
    real = [each for each in chain(*groups) if each]
    assert all(len(each) == 1 or len(each) * lengths[each].max() <= budget for each in real)
    assert grouping.padded_tokens == sum(len(each) * lengths[each].max() for each in real)
    assert grouping.most_samples == max(map(len, real))
    assert all(set(grouping.owners()[list(chain(*own))]) <= {rank} for rank, own in enumerate(groups))
    assert grouping.ranks_with_placeholders() == {rank for rank, own in enumerate(groups) if not all(own)}
    assert count % ranks or not grouping.ranks_with_placeholders()


def test_it_pads_less_than_the_trainers_sampler_and_uses_few_sample_counts():
    from transformers.trainer_pt_utils import BatchRebalanceSampler

    random, ours, theirs, counts = np.random.RandomState(0), 0, 0, set()
    for _ in range(30):
        lengths = lengths_of(random)
        shapes = np.array(shapes_of(regroup(lengths, 2048 // lengths, 2, 128), lengths, 2))
        ours, counts = ours + shapes.prod(axis=2).max(axis=0).sum(), counts | set(shapes[:, :-1, 0].flat)
        samplers = [
            BatchRebalanceSampler(lengths, 64, 2, shapes.shape[1], False, rank=rank) for rank in (0, 1)
        ]
        theirs += np.max(
            [[len(each) * lengths[each].max() for each in own] for own in samplers], axis=0
        ).sum()
    assert ours < theirs and counts <= {*range(1, 9), 10, 12, 14, 16, 20, 24, 28}


@seeded
@given(st.floats(0, 0.6), st.floats(0, 1), st.floats(1.05, 4), st.integers(0, 99))
def test_no_step_after_the_first_exceeds_a_budget_that_its_longest_sample_fits(fixed, squared, room, seed):
    alone = 10**9  # What the rare sample needs.
    memory = (
        fixed * alone,
        (1 - fixed) * (1 - squared) * alone / 1920,
        (1 - fixed) * squared * alone / 1920**2,
    )

    def budget_at(step):
        return RESTING + alone * (1.05 if 15 <= step < 25 else room)

    earlier = None
    for step, (state, _, peak, _) in enumerate(run(35, budget_at, memory, 5000, rare=0.005, seed=seed)):
        assert peak <= budget_at(step) or not step
        if earlier and state.change is not earlier.change and state.change["reason"] == "memory":
            assert state.budget < earlier.budget
        earlier = state


@pytest.mark.parametrize("in_flight", [1, 2, 4])
def test_where_fuller_is_faster_it_uses_most_of_the_budget(in_flight):
    budget = RESTING + 10**6 * 500 * in_flight
    peaks = [peak for *_, peak, _ in run(40, lambda _: budget, (0, 10**6, 0), 5000, in_flight)]
    assert max(peaks[1:]) <= budget and np.median(peaks[20:]) - RESTING > 0.6 * (budget - RESTING)


@pytest.mark.parametrize("overhead", [10, 100, 1000, 10_000])
def test_it_comes_near_the_fastest_grouping_through_noise(overhead):
    taken = best = 0
    for seed in range(4):
        for state, lengths, *_ in list(run(100, lambda _: 10**15, overhead=overhead, seed=seed, noise=0.05))[
            50:
        ]:
            ideal = regroup(lengths, np.full(64, 64), 2, overhead)
            times = [
                np.prod(shapes_of(each, lengths, 2), axis=2).max(axis=0) + overhead
                for each in (state.grouping, ideal)
            ]
            taken, best = taken + times[0].sum(), best + times[1].sum()
    assert taken < 1.05 * best


def test_an_oom_halves_the_fullest_micro_batch_until_there_is_none_to_halve():
    lengths = np.full(16, 10)
    state, sizes = TokenState(2, 8).decide(0, lengths, None, [1]), []
    with pytest.raises(OutOfBudgetError, match="one sample in each micro-batch"):
        while True:
            sizes.append(state.grouping.most_samples)
            state = state.on_oom(0, 1).decide(0, lengths, None, [1])
    assert sizes[1:] == [4, 2, 1]
    assert state.decide(50, lengths, None, [1]).grouping.most_samples == sizes[0]


def test_memory_that_no_shape_changes_needs_no_headroom():
    steps = list(run(80, lambda _: RESTING + 22 * 10**9, (20 * 10**9, 10**6, 0), 5000))
    assert max(peak for *_, peak, _ in steps) <= RESTING + 22 * 10**9 and steps[-1][0].budget > 1000


def test_further_replays_of_a_step_do_not_deepen_the_ban():
    lengths = np.full(16, 10)
    state = TokenState(2, 8).decide(0, lengths, None, [1])
    for _ in range(3):
        state = state.on_oom(0, 1).decide(0, lengths, None, [1])
    assert [each.grouping.most_samples for each in (state, state.decide(1, lengths, None, [1]))] == [1, 4]


@pytest.mark.parametrize(
    ("collate", "expected"),
    [
        (lambda length: length, [5, 100, 1000]),
        (lambda length: length - 1, [5, 100, 1000]),
        (lambda length: length // 4, [5, 100, 1000]),
        (lambda length: -(-length // 64) * 64, [64, 128, 1024]),
        (lambda length: min(length, 256), [5, 100, 256]),
        (lambda length: 256, [256, 256, 256]),
    ],
    ids=["none", "shifted", "another unit", "a multiple", "truncated", "fixed"],
)
def test_it_learns_how_the_collate_function_pads(collate, expected):
    ranks = [Padding(), Padding()]
    for number, length in enumerate([400, 31, 300, 90]):
        ranks[number % 2] = ranks[number % 2].after_batch(length, collate(length))
    assert Padding.of_all(np.array(ranks, float).T).padded(np.array([5, 100, 1000])).tolist() == expected

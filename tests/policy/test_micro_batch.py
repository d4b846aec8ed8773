"""The policy against simulated ranks, whose true times and peaks the tests know."""

import math
import random
from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.batch import divisors
from dsbatch.policy.global_batch import GlobalBatchState
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError, decide
from dsbatch.policy.speed_search import SpeedSearch
from dsbatch.policy.state import PolicyState, SizeLimits
from dsbatch.records.candidates import Candidate
from dsbatch.units import MIB
from tests.policy.simulation import simulate


class Pipeline:
    """Two stages. Each micro-batch has a fixed cost, and the second stage's optimizer needs much."""

    def __init__(self, per_rank=256, overhead=8.0, optimizer_mib=40, noise=0.0, seed=0):
        self.per_rank, self.overhead, self.optimizer_mib, self.noise = (
            per_rank,
            overhead,
            optimizer_mib,
            noise,
        )
        self.sizes = divisors(per_rank)
        self.random = random.Random(seed)

    def seconds(self, size):
        return (self.per_rank / size + 1) * (self.overhead + size)

    def peaks(self, size):
        first = 720 + 1.5 * min(2 * size, self.per_rank) + 0.8 * size
        return [int(first * MIB), int(max(720 + size, 700 + self.optimizer_mib) * MIB)]

    def run(self, start, budget_mib, steps=60, believed=None):
        """The micro-batch of each step. `believed` is the pipeline that a profile predicted."""
        ranks = [
            RankMemoryModel(self.per_rank, in_flight, saved * MIB, 20 * MIB, 700 * MIB, {start: peak}, start)
            for in_flight, saved, peak in zip((2, 1), (1.5, 0.5), self.peaks(start), strict=True)
        ]
        state, tried = PolicyState.start(self.per_rank, start, SizeLimits()), {start}
        if believed:
            predictions = [
                Candidate(
                    2,
                    size,
                    self.per_rank,
                    seconds_per_step=believed.seconds(size),
                    peak_bytes=believed.peaks(size),
                )
                for size in self.sizes
            ]
            state = state.expecting(predictions, math.inf)

        def take_step(step, per_rank, size):
            slowdown = (1 if size in tried else 1.3) + self.noise * self.random.random()
            tried.add(size)
            return self.seconds(size) * slowdown, self.peaks(size)

        states = simulate(
            state.observe_first(ranks),
            range(1, steps),
            lambda step: [int(budget_mib(step) * MIB)] * 2,
            take_step,
        )
        return [start, *(each.current.micro_batch for each in states)]

    def highest_mib(self, size):
        return max(self.peaks(size)) / MIB

    def padded_mib(self, size):
        """With more headroom than the policy may ask for. An optimizer's peak can hide the activations'."""
        pairs = zip(self.peaks(size), self.peaks(1), strict=True)
        return max(1.01 * peak + 0.45 * (peak - least) for peak, least in pairs) / MIB + 0.5 * size


def cases(count=120):
    """Seeded draws of a pipeline, a starting size, headroom above the least peak, and a step."""
    for seed in range(count):
        draw = random.Random(seed)
        pipeline = Pipeline(
            per_rank=draw.choice([7, 32, 100, 240, 256, 720, 1024]),
            overhead=draw.choice([0.1, 2, 8, 50, 2000]),
            optimizer_mib=draw.choice([10, 100, 900]),
            noise=draw.choice([0, 0.05]),
            seed=seed,
        )
        yield seed, pipeline, draw.choice(pipeline.sizes), 3 * 1000 ** draw.random(), draw.randint(1, 35)


def test_it_settles_within_30_steps_on_the_fastest_that_fits():
    for seed, pipeline, start, headroom, _ in cases():
        budget = pipeline.highest_mib(1) + headroom
        sizes = pipeline.run(start, lambda _, budget=budget: budget)
        assert all(pipeline.highest_mib(size) <= budget for size in sizes[1:]), seed
        assert len(set(sizes[29:])) == 1, seed
        roomy = [size for size in pipeline.sizes if pipeline.padded_mib(size) <= budget]
        # Leaving an accumulation of 1 needs memory for the gradients as well.
        if start < pipeline.per_rank or not 0 <= budget - pipeline.highest_mib(start) < 40:
            assert pipeline.seconds(sizes[-1]) <= 1.08 * min(map(pipeline.seconds, [1, *roomy])), seed


def test_it_is_under_a_dropped_budget_at_once_and_comes_back():
    for seed, pipeline, start, headroom, drop in cases():
        low = pipeline.highest_mib(1) + headroom
        budgets = [low if drop <= step < 50 else 10**5 for step in range(90)]
        sizes = pipeline.run(start, budgets.__getitem__, steps=90)
        assert all(pipeline.highest_mib(size) <= low for size in sizes[drop:50]), seed
        assert len(set(sizes[79:])) == 1, seed
        assert pipeline.seconds(sizes[-1]) <= 1.08 * min(map(pipeline.seconds, pipeline.sizes)), seed


def test_with_a_prediction_it_goes_straight_to_the_best_sizes():
    for seed, pipeline, start, headroom, _ in cases():
        budget = pipeline.highest_mib(1) + headroom
        blind, guided = (
            pipeline.run(start, lambda _, b=budget: b, believed=each) for each in (None, pipeline)
        )
        assert all(pipeline.highest_mib(size) <= budget for size in guided[1:]), seed
        assert pipeline.seconds(guided[-1]) <= 1.08 * pipeline.seconds(blind[-1]), seed
    pipeline = Pipeline(overhead=50)
    sizes = pipeline.run(2, lambda _: 10**5, believed=pipeline)
    assert sizes[1] == sizes[-1] == min(pipeline.sizes, key=pipeline.seconds)
    assert len(set(sizes[10:])) == 1


def test_a_wrong_prediction_gives_way_to_measured_steps():
    pipeline = Pipeline(overhead=50)
    assert pipeline.run(8, lambda _: 10**5, believed=Pipeline(overhead=0.1))[-1] == 128


def test_the_fastest_is_not_the_largest():
    assert Pipeline(overhead=4).run(256, lambda _: 10**5)[-1] == 32


def test_heavy_noise_does_not_make_it_flap():
    for seed in range(50):
        sizes = Pipeline(noise=0.5, seed=seed).run(8, lambda _: 10**5, steps=200)
        assert len(set(sizes[29:])) == 1


def test_a_budget_that_trembles_does_not_make_it_flap():
    pipeline = Pipeline(overhead=2000)
    for centre in range(800, 1400, 7):
        sizes = pipeline.run(8, lambda step, centre=centre: centre + 2 * (-1) ** step, steps=80)
        assert sum(a != b for a, b in pairwise(sizes[30:])) == 0


def test_it_does_not_shrink_where_that_saves_nothing():
    pipeline = Pipeline(optimizer_mib=900)
    assert pipeline.run(32, lambda _: 1602)[-1] in (32, 64)


@pytest.mark.parametrize(("budget", "known"), [(100, "predicted"), (730, "measured")])
def test_a_budget_too_small_for_any_size_names_one_that_works(budget, known):
    with pytest.raises(OutOfBudgetError, match=rf"smallest micro-batch, 1,.*\({known}\)") as caught:
        Pipeline().run(32, lambda _: budget)
    enough = int(str(caught.value).split('"')[1].removesuffix("MiB"))
    assert Pipeline().highest_mib(Pipeline().run(32, lambda _: enough)[-1]) <= enough


def test_a_size_set_by_hand_holds_while_it_fits():
    ranks = [RankMemoryModel(64, 1, MIB, 0, 100 * MIB, {8: 120 * MIB, 32: 180 * MIB})]
    timed = GlobalBatchState(32, 8, search=SpeedSearch({8: (1.0,), 32: (9.0,)}))
    search = PolicyState(SizeLimits(), timed).held_at(32, 32).current.search
    assert decide(32, divisors(64), ranks, [999 * MIB], search).micro_batch == 32
    assert decide(256, divisors(256), [replace(ranks[0], per_rank=256)], [9999 * MIB], search).reason == ""
    assert decide(32, divisors(64), ranks, [150 * MIB], search).reason == "memory"


def test_what_the_process_gained_counts_against_the_other_sizes():
    rank = RankMemoryModel(64, 1, 1, 0, 100, {8: 120, 32: 180}).at_rest(150, current=8)
    assert rank.peaks == {8: 120, 32: 230}


def test_after_a_blind_shrink_it_goes_back_up_in_one_move():
    ranks = [RankMemoryModel(64, 1, 0, 0, 700 * MIB, {64: 1500 * MIB})]
    down = decide(64, divisors(64), ranks, [1000 * MIB], SpeedSearch())
    assert down.micro_batch == 1
    ranks = [ranks[0].after_step(1, 712 * MIB)]
    assert decide(1, divisors(64), ranks, [1000 * MIB], down.search.after_step(1, 9.0)).micro_batch == 16


@given(st.dictionaries(st.sampled_from([1, 2, 4, 8, 16, 32]), st.integers(100, 1000), min_size=1), st.data())
def test_peaks_that_depend_on_the_data_never_make_a_change_for_memory_grow(peaks, data):
    sizes, current = [1, 2, 4, 8, 16, 32], data.draw(st.sampled_from(sorted(peaks)))
    floors, has_holes = dict.fromkeys(sizes, 50), data.draw(st.booleans())
    rank = RankMemoryModel(32, 1, 1.0, 0, 50, peaks, floors=floors, has_holes=has_holes)
    measured = [rank.peak_bytes(size) for size in sorted(peaks)]
    assert measured == sorted(measured)
    decision = decide(current, sizes, [rank], [data.draw(st.integers(100, 1200))], SpeedSearch())
    assert decision.reason != "memory" or decision.micro_batch < current

"""Elastic mode's choice, against a simulated rank."""

import random

import pytest

from dsbatch.batch import Sizes
from dsbatch.policy.elasticity import Elasticity
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.state import PolicyState, SizeLimits
from dsbatch.units import MIB
from tests.policy.simulation import simulate, sizes_of

BATCHES = [8, 16, 32, 64, 128, 256, 512]


def peak(size):
    return (700 + 2 * size) * MIB


def run(seconds, start, budget_mib, steps):
    def take_step(step, per_rank, size):
        assert peak(size) <= budget_mib(step) * MIB
        return seconds(per_rank, size), [peak(size)]

    state = PolicyState.start(start, 4, SizeLimits(per_rank_batches=BATCHES))
    state = state.observe_first([RankMemoryModel(start, 1, 2 * MIB, 0, 700 * MIB, {4: peak(4)})])
    return list(
        map(sizes_of, simulate(state, range(steps), lambda step: [budget_mib(step) * MIB], take_step))
    )


def test_it_settles_on_the_smallest_global_batch_within_5_percent_of_the_best_that_fits():
    exact = 0
    for seed in range(24):
        draw = random.Random(seed)
        update, overhead = draw.choice([0, 1, 5, 300]), draw.choice([0.1, 2, 30])

        def seconds(per_rank, size, update=update, overhead=overhead):
            return update + per_rank / size * (overhead + size)

        taken = run(seconds, draw.choice(BATCHES), lambda step: 800 if 80 <= step < 160 else 10**4, 240)
        for end, largest in ((80, 512), (160, 32), (240, 512)):
            speeds = {per_rank: per_rank / seconds(per_rank, min(per_rank, largest)) for per_rank in BATCHES}
            expected = min(per_rank for per_rank in BATCHES if speeds[per_rank] >= 0.95 * speeds[512])
            [(per_rank, size)] = set(taken[end - 10 : end])
            assert per_rank / seconds(per_rank, size) >= 0.94 * speeds[512] and per_rank <= 2 * expected, (
                seed,
                end,
            )
            exact += per_rank == expected
    assert exact >= 0.9 * 72


@pytest.mark.parametrize(
    ("ends", "own", "expected"),
    [((32, 256), 64, [16, 32, 64, 128]), ((20, 254), 48, [10, 12, 24, 48, 96, 112]), ((7, 9), 64, [4])],
)
def test_the_global_batches_stay_inside_the_range(ends, own, expected):
    assert Elasticity(*ends, "sqrt").per_rank_batches(Sizes(own // 2, 1, 2), 10**6) == expected

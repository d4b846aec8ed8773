"""Elastic mode's choice, against a simulated rank."""

import random
from dataclasses import replace

import pytest

from dsbatch.batch import divisors
from dsbatch.jobs.elasticity import Elasticity
from dsbatch.policy.global_batch import GlobalBatchState, next_move
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.units import MIB

LADDER = [8, 16, 32, 64, 128, 256, 512]


def peak(size):
    return (700 + 2 * size) * MIB


def run(seconds, start, budget_mib, steps):
    rung, visited, taken = (
        GlobalBatchState(start, 4, [RankMemoryModel(start, 1, 2 * MIB, 0, 700 * MIB, {4: peak(4)})]),
        {},
        [],
    )
    for step in range(steps):
        move = next_move(rung, LADDER, visited, divisors, [budget_mib(step) * MIB])
        assert bool(move.reason) == (
            (move.rung.share, move.rung.micro_batch) != (rung.share, rung.micro_batch)
        )
        visited[rung.share], rung, size = rung, move.rung, move.rung.micro_batch
        assert peak(size) <= budget_mib(step) * MIB
        ranks = [rung.ranks[0].after_step(size, peak(size))]
        rung = replace(rung, ranks=ranks, search=rung.search.after_step(size, seconds(rung.share, size)))
        taken.append((rung.share, size))
    return taken


def test_it_settles_on_the_smallest_global_batch_within_5_percent_of_the_best_that_fits():
    exact = 0
    for seed in range(24):
        draw = random.Random(seed)
        update, overhead = draw.choice([0, 1, 5, 300]), draw.choice([0.1, 2, 30])

        def seconds(share, size, update=update, overhead=overhead):
            return update + share / size * (overhead + size)

        taken = run(seconds, draw.choice(LADDER), lambda step: 800 if 80 <= step < 160 else 10**4, 240)
        for end, largest in ((80, 512), (160, 32), (240, 512)):
            speeds = {share: share / seconds(share, min(share, largest)) for share in LADDER}
            expected = min(share for share in LADDER if speeds[share] >= 0.95 * speeds[512])
            [(share, size)] = set(taken[end - 10 : end])
            assert share / seconds(share, size) >= 0.94 * speeds[512] and share <= 2 * expected, (seed, end)
            exact += share == expected
    assert exact >= 0.9 * 72


@pytest.mark.parametrize(
    ("ends", "own", "expected"),
    [((32, 256), 64, [16, 32, 64, 128]), ((20, 254), 48, [10, 12, 24, 48, 96, 112]), ((7, 9), 64, [4])],
)
def test_the_ladder_stays_inside_the_range(ends, own, expected):
    assert Elasticity(*ends, "sqrt").ladder(own, 2, 10**6) == expected

import math
from contextlib import suppress
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dsbatch.tune.search import Result, Search, TrialsExhaustedError
from dsbatch.tune.space import Axis, Point, Space

ZERO = Axis("stage", (0, 1, 2, 3), 0)


def searched(space, measure, trials=1000, known=(), is_thorough=False):
    results = dict(known)

    def launch(point):
        if len(results) >= trials:
            raise TrialsExhaustedError
        assert point not in results and space.accepted(point)
        assert not any(
            each.is_too_large and other.settings == point.settings and other.micro_batch <= point.micro_batch
            for other, each in results.items()
        )
        results[point] = measure(point)
        return results[point]

    with suppress(TrialsExhaustedError):
        Search(space, launch, dict(results)).run(is_thorough=is_thorough)
    return results


def space_of(start, total, axes=(), ranks=2):
    return Space(
        Point(start, total), axes, [total], (), lambda p: None if total % (p.micro_batch * ranks) else p
    )


@pytest.mark.parametrize("start", range(9))
def test_it_finds_the_best_micro_batch_within_its_launches(start):
    for peak, fits in product(range(9), range(10)):

        def measure(point, peak=peak, fits=fits):
            power = math.log2(point.micro_batch)
            return Result(None, True) if power > fits else Result(100 - abs(power - peak))

        powers = [math.log2(point.micro_batch) for point in searched(space_of(2**start, 512), measure)]
        best = min(peak, fits)
        assert powers[0] == start and best in powers
        if best >= start - 2:
            assert len(powers) <= 7, (peak, fits)
        if best <= start:  # It looks upwards first, and then pays a launch for each halving, and two more.
            assert sum(power > start for power in powers) <= 3, (peak, fits)
            assert sum(power < start for power in powers) <= start - best + 2, (peak, fits)
        else:
            assert min(powers) == start, (peak, fits)


@settings(max_examples=4)
@given(st.randoms(use_true_random=True), st.integers(1, 12))
def test_a_wide_space_is_used_up_and_a_resumed_search_goes_on(random, cut):
    space = space_of(4, 48, [ZERO])
    table = {
        point: Result(None, True)
        if point.micro_batch > 3 * 2 ** point.value(ZERO)
        else Result(random.random())
        for point in space.points()
        if space.accepted(point)
    }
    resumed = searched(space, table.get, known=searched(space, table.get, cut))
    assert {point for point, each in table.items() if each.score} <= resumed.keys()

from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.errors import DsbatchError
from dsbatch.planning.cuts import balanced_cuts, check_cuts


@given(st.lists(st.tuples(st.integers(0, 50), st.booleans()), min_size=1, max_size=9), st.integers(1, 4))
def test_no_other_cuts_have_a_quicker_slowest_stage(layers, stages):
    seconds, trainable = zip(*layers, strict=True)

    def spans(cuts):
        return list(pairwise([0, *cuts, len(layers)]))

    def slowest(cuts):
        return max(sum(seconds[start:stop]) for start, stop in spans(cuts))

    every = combinations(range(1, len(layers)), stages - 1)
    possible = [cuts for cuts in every if all(any(trainable[start:stop]) for start, stop in spans(cuts))]
    if not possible:
        with pytest.raises(DsbatchError, match="too few"):
            balanced_cuts(seconds, trainable, stages)
        return
    cuts = tuple(balanced_cuts(seconds, trainable, stages))
    assert cuts in possible
    assert slowest(cuts) == min(map(slowest, possible))


@pytest.mark.parametrize(("cuts", "message"), [([3], "from 1 to 2"), ([1, 2], r"Stage 1 \(layers 1 to 1\)")])
def test_cuts_that_cannot_work(cuts, message):
    with pytest.raises(DsbatchError, match=message):
        check_cuts([True, False, True], cuts)

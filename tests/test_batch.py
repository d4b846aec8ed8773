import doctest
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

import dsbatch
from dsbatch import SizeError, solve
from dsbatch.batch import micro_batch_choices
from dsbatch.job_files.sizes import SIZE_NAMES, size_keys
from tests.oracle import deepspeed_sizes, triple

totals = st.sampled_from([16, 48, 96, 100, 240, 256, 720]) | st.integers(1, 600)
smalls = st.integers(1, 12)


def test_the_docstring_example_runs():
    assert doctest.testmod(dsbatch.batch) == (0, 1)


@given(
    smalls, st.integers(1, 3), st.integers(1, 2), st.none() | totals, st.none() | smalls, st.none() | smalls
)
def test_solve_agrees_with_deepspeed_and_offers_only_what_it_accepts(ranks, pp, tp, total, micro, steps):
    if not (total or micro):
        return
    asked = {"global_batch": total, "micro_batch": micro, "accumulation": steps}
    theirs = deepspeed_sizes({key: asked[name] for key, name in SIZE_NAMES.items() if asked[name]}, ranks)
    try:
        assert triple(solve(ranks * pp * tp, pp=pp, tp=tp, **asked)) == theirs
    except SizeError as error:
        assert theirs is None
        assert error.nearest
        for offer in error.nearest:
            assert deepspeed_sizes(size_keys(offer), ranks) == triple(offer)


@given(smalls, totals, st.integers(1, 64))
def test_a_limit_gives_the_largest_micro_batch_under_it(ranks, per_rank, limit):
    sizes = solve(ranks, global_batch=ranks * per_rank, max_micro_batch=limit)
    assert sizes.micro_batch == max(n for n in range(1, limit + 1) if per_rank % n == 0)
    assert deepspeed_sizes(size_keys(sizes), ranks) == triple(sizes)


@pytest.mark.parametrize(
    ("asked", "expected"),
    [
        ({"accumulation": 4}, (8, 1, 4)),
        ({"accumulation": 4, "max_micro_batch": 6}, (48, 6, 4)),
        ({"global_batch": 64, "micro_batch": 4, "cp": 2}, (64, 4, 16)),
    ],
)
def test_sizes_that_deepspeed_has_no_rule_for(asked, expected):
    assert triple(solve(2, **asked)) == expected


def test_seven_ranks_get_the_cause_and_three_ways_out():
    with pytest.raises(SizeError) as caught:
        solve(7, global_batch=256, micro_batch=2)
    assert "No micro-batch can work, as 7 does not divide 256" in str(caught.value)
    assert [sizes.global_batch for sizes in caught.value.nearest] == [252, 266]
    assert "or 8 GPUs" in str(caught.value)


def test_the_first_offer_keeps_the_global_batch():
    with pytest.raises(SizeError, match=r"100 is not micro-batch 8 × accumulation 4 .* \(128\)") as caught:
        solve(4, global_batch=100, micro_batch=8, accumulation=4)
    assert [triple(sizes) for sizes in caught.value.nearest[:2]] == [(100, 5, 5), (96, 8, 3)]


def test_a_limit_is_never_passed():
    with pytest.raises(SizeError, match="needs micro-batch 32, above 8") as caught:
        solve(1, global_batch=64, accumulation=2, max_micro_batch=8)
    assert triple(caught.value.nearest[0]) == (64, 8, 8)


def test_gpus_that_the_model_does_not_divide():
    with pytest.raises(SizeError, match="Use 4 or 8 GPUs"):
        solve(6, pp=2, tp=2, micro_batch=1)


@pytest.mark.parametrize("bad", [0, -1, 2.5, True, "4", 10**30])
@pytest.mark.parametrize("name", ["gpus", "pp", "global_batch", "micro_batch", "accumulation"])
def test_a_size_must_be_a_whole_number(name, bad):
    with pytest.raises(ValueError, match="whole number"):
        solve(**{"gpus": 2, "micro_batch": 1, name: bad})


def test_solving_needs_no_torch():
    code = "import sys, dsbatch; dsbatch.solve(2, micro_batch=1); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("limits", "expected"),
    [
        ({}, [1, 2, 3, 4, 6, 8, 12, 24]),
        ({"minimum": 2, "maximum": 7}, [2, 3, 4, 6]),
        ({"multiple_of": 4, "accumulation_multiple_of": 2}, [4, 12]),
        ({"minimum": 32}, [24]),
    ],
)
def test_the_micro_batches_of_a_per_rank_batch(limits, expected):
    assert micro_batch_choices(24, **limits) == expected

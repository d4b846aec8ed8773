"""The pure parts of the memory estimate: the allocator's model, the choices and the search for GPUs."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.fit.hugging_face.allocator import CachingAllocator
from dsbatch.fit.hugging_face.choices import Fit
from dsbatch.fit.hugging_face.need import need_of
from dsbatch.fit.hugging_face.record import FitSummary
from dsbatch.fit.hugging_face.settings import MemorySettings, alternatives
from dsbatch.fit.hugging_face.trace import HOST, PARTS, AllocationTrace
from dsbatch.fit.hugging_face.verdict import verdict
from dsbatch.fit.hugging_face.workload import Workload
from dsbatch.fit.hugging_face.world_size import least_gpus
from dsbatch.records.candidates import Candidate
from dsbatch.units import GIB, MIB
from tests.emulated_gpu.allocator import Allocator

OWN = MemorySettings(0, False, 2)


@given(st.lists(st.tuples(st.integers(2049, 200_000), st.booleans()), max_size=12))
def test_the_allocator_reserves_what_a_second_model_of_it_does(steps):
    ours, theirs, live = CachingAllocator(1 << 50), Allocator(1 << 50), []
    for number, (blocks, frees_oldest) in enumerate(steps, 1):
        ours.replay([(number, 512 * blocks, 0)])
        live.append((number, theirs.allocate(512 * blocks)))
        if frees_oldest:
            oldest, block = live.pop(0)
            ours.replay([(oldest, 0, 0)])
            theirs.free(block)
    assert ours.reserved_bytes == theirs.reserved


def test_the_need_counts_a_segment_that_one_live_block_pins():
    """100 MiB are freed, 20 MiB of them are used again, and then 90 MiB no longer fit in that segment."""
    sizes = np.array([0, 100, 20, 90, 7]) * MIB
    trace = AllocationTrace(
        1,
        np.array([4, 1, -1, 2, 3, -3, -2]),
        sizes,
        np.zeros(5, bool),
        np.array([0, 0, 0, 0, HOST]),
        np.array([0, 0, PARTS.index("weights"), PARTS.index("logits"), 0]),
        ((0, "forward"), (4, "backward")),
        1,
    )
    need = need_of(trace, 1, gpus=2)
    assert (need.allocated_bytes, need.host_bytes, need.phase) == (110 * MIB, 7 * MIB, "backward")
    assert (need.parts_bytes["weights"], need.parts_bytes["logits"]) == (20 * MIB, 90 * MIB)
    assert need.parts_bytes["fragments"] == pytest.approx(80 * MIB, rel=0.02)
    assert need_of(trace, 1, gpus=2, is_expandable=True).parts_bytes["fragments"] < 2 * MIB
    assert need.peak_bytes - need_of(trace, 1, gpus=1).peak_bytes == need.parts_bytes["nccl"] > 0


def fit_of(rows, **summary):
    candidates = [
        Candidate(
            1,
            micro,
            8 if 8 % micro == 0 else micro,
            1,
            8 // micro,
            None,
            each.changes_from(OWN),
            None,
            [gib * GIB],
            None,
            [10 * GIB],
        )
        for each, micro, gib in rows
    ]
    largest = max((micro for each, micro, gib in rows if each == OWN and gib <= 10), default=0)
    return Fit(
        FitSummary("ds.json", 1, 10 * GIB, 8, 8, OWN.options(), "", 1, 1, largest, **summary), candidates
    )


def test_the_jobs_own_settings_are_kept_if_they_fit_and_else_the_cheapest_are_taken():
    others = [
        (MemorySettings(1, True, 2), 8, 3),
        (MemorySettings(0, True, 1), 8, 5),
        (MemorySettings(0, False, 3), 1, 9),
    ]
    fit = fit_of([(OWN, 8, 30), (OWN, 3, 10), (OWN, 2, 8), *others])
    assert (fit.recommended.options, fit.recommended.micro_batch) == ({}, 2)
    assert verdict(fit).endswith("Its largest micro-batch is 3, or 2 to keep the global batch.")
    assert [each.pareto for each in fit.with_front().candidates] == [True, False, True, True, True, False]
    fit = fit_of([(OWN, 8, 30), (OWN, 1, 11), *others])
    assert fit.settings_of(fit.recommended) == MemorySettings(0, False, 3)


def test_the_verdict_claims_only_what_the_caveats_allow():
    assert verdict(fit_of([(OWN, 8, 9)], may_be_lower=True)).startswith("The job as written fits")
    assert verdict(fit_of([(OWN, 8, 11)], may_be_lower=True)).startswith("The job as written may not fit")
    fit = fit_of([(OWN, 8, 9)], may_be_higher=True)
    fit = Fit(fit.summary, [replace(fit.as_written, excluded="DPO")])
    assert verdict(fit).startswith("It is unknown") and fit.recommended is None


@given(st.integers(1, 90), st.integers(700, 20_000), st.floats(0.5, 2))
def test_the_least_gpus_are_found_in_few_traces_even_from_a_poor_guess(fixed, sharded, error):
    asked = []

    def needs_on(worlds):
        asked.append(worlds)
        return {gpus: fixed * GIB + sharded * GIB // gpus for gpus in worlds}

    needs = needs_on([8, *range(16, 1025, 8)])
    expected = next((gpus for gpus, need in needs.items() if need <= 80 * GIB), 0)
    assert least_gpus(8, needs[8], int(error * sharded * GIB), 80 * GIB, needs_on) == expected
    assert len(asked) <= 1 + 4


def test_fp16_is_never_moved_to_zero_0_where_deepspeed_does_not_scale_its_loss():
    for precision, stages in (("fp16", {1, 2, 3}), ("bf16", {0, 1, 2, 3})):
        assert {each.stage for each in alternatives({precision: {"enabled": True}}, Workload())} == stages

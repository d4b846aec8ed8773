"""The monitor on emulated GPUs, and what it costs a settled step."""

import re

import pytest

from dsbatch.units import GIB, MIB
from tests.launched.harness import Cases


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    machine = {"total_bytes": 80 * GIB, "context_bytes": 600 * MIB}
    return Cases("gpu_memory", tmp_path_factory.mktemp("gpu-memory"), kind="emulated", **machine)


def column(steps, name):
    return [max(step[name]) if name.endswith("_bytes") else step[name] for step in steps]


def test_an_evaluation_twice_the_size_of_the_budget_changes_nothing(ran):
    steps = ran["evaluation"]
    assert column(steps, "micro_batch") == [2] * 6
    assert column(steps, "peak_bytes") == pytest.approx(column(ran["undisturbed"], "peak_bytes"), rel=0.05)


def test_a_segment_that_a_stray_tensor_pins_neither_ends_the_job_nor_slows_it_for_good(ran):
    steps = ran["pinned"]
    assert max(steps[7]["peak_bytes"]) > 20 * GIB and steps[7]["micro_batch"] < 16
    assert max(steps[-1]["peak_bytes"]) < 15 * GIB and steps[-1]["micro_batch"] == 16


def test_a_peak_from_an_old_cache_is_measured_again_before_it_is_believed(ran):
    peaks = column(ran["old cache"], "peak_bytes")
    assert peaks[3] > 9 * GIB and max(peaks[4], peaks[6]) < 4 * GIB
    assert column(ran["old cache"], "micro_batch") == [2] * 7


def test_the_workspace_of_cudnns_search_is_not_taken_for_need(ran):
    peaks = column(ran["autotuning"], "peak_bytes")
    assert peaks[0] > 30 * GIB and peaks[-1] < 3 * GIB


@pytest.mark.parametrize("stages", [1, 2])
def test_the_allocator_is_held_to_the_budget_from_the_first_step(ran, stages):
    steps = ran["limit", stages]
    assert steps[0]["replays"] >= 1 and steps[0]["change"]["reason"] == "out_of_memory"
    assert max(column(steps[:8], "shown_bytes")) <= 5 * GIB
    assert set(column(steps, "fraction")) == {1.0}  # Between steps the user's code has all of the device.
    assert max(column(steps[8:], "micro_batch")) == 16  # The larger budget has lifted the ban.


def test_it_shrinks_when_another_process_takes_the_memory_and_grows_when_that_ends(ran):
    steps = ran["pressure"]
    assert steps[5]["budget_bytes"] == [80 * GIB, 6 * GIB]
    assert max(column(steps[4:10], "micro_batch")) < 8 and steps[-1]["micro_batch"] == 16


def test_a_budget_that_nothing_fits_names_what_the_smallest_size_needs(ran):
    [needed] = re.findall(r'Give each rank "(\d+)MiB"', ran["too small"])
    assert int(needed) * MIB == pytest.approx(max(ran["autotuning"][-1]["peak_bytes"]), rel=0.1)


@pytest.mark.parametrize("stages", [1, 2])
def test_a_settled_step_adds_one_wait_and_a_few_operations(ran, stages):
    assert max(added["waits"] for added in ran["settled", stages]["added"]) == 1
    # A later stage also takes the norms of its gradients, which plain DeepSpeed wrongly leaves out.
    assert ran["settled", stages]["added"][0]["operations"] <= 3
    steps = ran["settled", stages]["steps"]
    assert all(step["skipped"] is False and len(step["split_seconds"]["compute"]) == 2 for step in steps)


@pytest.mark.parametrize("stages", [1, 2])
def test_the_ranks_messages_cost_no_wait_for_the_device_with_sockets_or_over_gloo(ran, stages):
    for with_sockets, over_gloo in ran["settled", stages]["waits"]:
        assert with_sockets == over_gloo <= 2  # For the copies that confirm the loss weights, and the loss.


def test_a_slow_block_outlasts_the_timeout_of_collectives(ran):
    assert ran["waited"] > 2

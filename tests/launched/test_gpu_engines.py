"""`attach`, `attach_trainer` and the profile on emulated GPUs, against the unmodified job."""

from itertools import product

import pytest
import torch

from dsbatch.units import GIB, MIB
from tests.launched.harness import Cases, steps_of
from tests.launched.reference import largest_difference


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("gpu_engines", tmp_path_factory.mktemp("gpu-engines"), kind="emulated", total_bytes=GIB)


def distance(one, other):
    return torch.cat(
        [(one["weights"][name] - weight).flatten() for name, weight in other["weights"].items()]
    ).norm()


@pytest.mark.parametrize(("way", "stage"), [*product(["attach", "Trainer"], [2, 3]), ("Trainer", "DDP")])
def test_in_bf16_a_step_is_replayed_after_an_oom_from_the_allocator(ran, way, stage):
    runs = ran[f"{way} {stage}"]
    monitored = runs["monitored"]
    assert (monitored["steps"][0] if way == "attach" else monitored["summary"])["replays"] >= 1
    assert distance(monitored, runs["plain"]) < 0.05 * distance(runs["start"], runs["plain"])
    assert set(monitored["over_nccl"]) <= {*runs["plain"]["over_nccl"], "barrier", "allgather_"}


@pytest.mark.parametrize("way", ["over gloo", "without gloo"])
def test_regrouping_sends_no_all_to_all_over_nccl(ran, way):
    run = ran["regrouped"][way]
    assert all(step["token_budget"] and step["accumulation"] > 1 for step in run["steps"])
    assert largest_difference(run["weights"], ran["regrouped"]["plain"]["weights"]) < 1e-5
    assert run["over_nccl"] and not [name for name in run["over_nccl"] if "alltoall" in name]
    added = run["over_nccl"]["_allgather_base_"] - ran["regrouped"]["plain"]["over_nccl"]["_allgather_base_"]
    assert bool(added) == (way == "without gloo")


def test_the_rounding_of_a_users_own_autocast_is_not_taken_for_a_dependence_on_the_batch(ran):
    assert [step["as_loaded"] for step in ran["under_autocast"]["steps"]] == [None, None]


def test_a_subclass_gets_regrouped_batches_on_the_device(ran):
    assert ran["trainer_subclass"]["devices"] == ["cuda"]
    assert all(step["token_budget"] for step in steps_of(ran.folder / "subclass/dsbatch")[1:])


def test_the_trainer_reports_the_peak_of_the_whole_run(ran):
    assert ran["trainer_subclass"]["peak_bytes"] == pytest.approx(300 * MIB, rel=0.01)


def test_a_plan_leaves_out_the_zero_stages_whose_buckets_do_not_fit(ran):
    assert ran["shardings"]["stages"] == [0]
    assert ["reduce_bucket_size" in note for note in ran["shardings"]["notes"]] == [True] * 3


def test_layer_specs_takes_the_branch_of_the_gpu(ran):
    torch.testing.assert_close(*ran["own_pipeline"])


def test_a_loss_that_leaves_its_weights_on_the_host_is_refused_with_the_fix(ran):
    assert "The loss fails" in ran["forgetful_loss"] and "input's device" in ran["forgetful_loss"]


def test_the_emulation_catches_planted_faults(ran):
    outcomes = ran["planted_faults"]
    assert "same device" in outcomes["a batch on the host"]
    assert "device type cpu" in outcomes["host data over NCCL"]
    assert "the loss is scaled by a number that changes" in outcomes["an early read"]
    assert outcomes["none"]["steps"][0]["replays"] == 1

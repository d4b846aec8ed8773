"""Under its defaults a job learns the same at any size, saves its work, and resumes only its own run."""

import pytest
import torch

from dsbatch.records import checkpoints
from tests.launched import toys
from tests.launched.harness import DEVICE, ROOT, job, start_ranks, steps_of, summary_of, weights_of
from tests.launched.reference import train_plainly


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("default jobs")
    start_ranks(2, ROOT / "tests/launched/default_jobs.py", folder)
    return folder


@pytest.fixture(scope="module")
def errors(folder):
    return torch.load(folder / "results.pt")


def assert_plain(directory, make, data, group=None):
    torch.manual_seed(0)
    model, weights = make(), weights_of(directory)
    train_plainly(model, data()[0], job(directory), len(steps_of(directory)), group)
    torch.testing.assert_close(
        {name: weights[name] for name, _ in model.named_parameters()},
        dict(model.named_parameters()),
        atol=2e-5,
        rtol=0,
    )


def saved_steps(directory):
    return list(map(checkpoints.step_of, checkpoints.listed(directory)))


def test_batch_norm_keeps_the_first_configs_groups_through_resizes_and_a_resume(folder):
    assert {step["micro_batch"] for step in steps_of(folder / "groups")} == {4, 8, 16}
    assert_plain(folder / "groups", toys.normalised, toys.of_2048, group=4)


def test_an_older_checkpoint_goes_on_without_groups(folder):
    saved = checkpoints.read(checkpoints.listed(folder / "older")[0]).manifest
    assert (saved.step, saved.monitor["batch_norm_group"]) == (6, False)


def test_a_restart_keeps_the_group_and_turns_on_checkpointing(folder):
    assert {step["micro_batch"] for step in steps_of(folder / "restarted")} == {8}
    saved = checkpoints.read(checkpoints.listed(folder / "restarted")[0]).manifest
    assert saved.job["dsbatch"]["activation_checkpointing"]
    assert_plain(folder / "restarted", toys.normalised, toys.of_2048, group=8)


@pytest.mark.skipif(DEVICE != "cpu", reason="the model's ballast is on the host")
def test_a_group_over_the_budget_is_recomputed_for_as_long_as_it_must_be(folder):
    steps = steps_of(folder / "tight")
    peaks = [max(step["peak_bytes"]) for step in steps]
    assert all(peak <= step["budget_bytes"][0] for peak, step in zip(peaks, steps, strict=True))
    assert peaks[7] - peaks[5] > 300 * 2**20
    assert_plain(folder / "tight", toys.hungry, toys.of_2048, group=16)


@pytest.mark.skipif(DEVICE != "cpu", reason="the model's ballast is on the host")
def test_a_group_that_is_still_over_the_budget_stops_with_a_checkpoint_and_another_group(folder, errors):
    assert '"batch_norm_group": ' in errors["too tight"]
    assert saved_steps(folder / "too tight") == [len(steps_of(folder / "too tight"))]


def test_a_job_saves_by_the_clock_and_at_its_end_unless_told_not_to(folder):
    assert [saved_steps(folder / name) for name in ("by the clock", "ample", "never")] == [[3, 2], [2], []]


def test_a_default_save_that_fails_costs_a_note(folder):
    assert "A checkpoint was skipped" in summary_of(folder / "full disk")["notes"][0]
    assert_plain(folder / "full disk", toys.small, toys.of_109)


def test_a_finished_model_is_not_given_up_for_an_older_checkpoint(folder, errors):
    assert "finished at step 4, and its last checkpoint is step-2" in errors["stale"]
    assert_plain(folder / "stale", toys.small, toys.of_109)


def test_a_stop_that_cannot_save_a_checkpoint_saves_the_weights(folder, errors):
    assert "NVMe" in errors["weights only"]
    assert_plain(folder / "weights only", toys.small, toys.of_109)


def test_other_data_of_the_same_length_leaves_the_run_alone(folder, errors):
    assert "trained on other samples" in errors["other data"]
    assert (saved_steps(folder / "other data"), summary_of(folder / "other data")["steps"]) == ([2], 2)


def test_sparse_and_expanded_buffers_are_moved_saved_and_resumed(folder):
    assert [step["cuts"] for step in steps_of(folder / "odd buffers")] == [[2], [3], None, None]
    assert_plain(folder / "odd buffers", toys.with_odd_buffers, toys.of_109)


def test_a_move_that_runs_out_of_memory_costs_a_note(folder):
    assert "The cuts did not move" in summary_of(folder / "no room to move")["notes"][0]
    assert_plain(folder / "no room to move", toys.small, toys.of_109)


def test_no_other_job_fails(errors):
    assert errors.keys() <= {"too tight", "other data", "stale", "weights only"}

"""Under its defaults a job learns the same at any size, saves its work, and resumes only its own run."""

import pytest
import torch

from dsbatch.records import checkpoints
from tests.launched import toys
from tests.launched.harness import Cases, job, steps_of, summary_of, weights_of
from tests.launched.reference import train_plainly


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("default_jobs", tmp_path_factory.mktemp("default jobs"))


def on_gpus(folder):
    return Cases("default_jobs", folder, kind="emulated", total_bytes=16 * 2**30)


def assert_plain(directory, make, data, group=None, **options):
    torch.manual_seed(0)
    model, weights = make(), weights_of(directory)
    train_plainly(model, data()[0], job(directory, **options), len(steps_of(directory)), group)
    torch.testing.assert_close(
        {name: weights[name] for name, _ in model.named_parameters()},
        dict(model.named_parameters()),
        atol=2e-5,
        rtol=0,
    )


def saved_steps(directory):
    return list(map(checkpoints.step_of, checkpoints.listed(directory)))


def test_batch_norm_keeps_the_first_configs_groups_through_resizes_and_a_resume(ran):
    assert {step["micro_batch"] for step in steps_of(ran.folder_of("groups"))} == {4, 8, 16}
    assert_plain(ran.folder_of("groups"), toys.normalised, toys.of_2048, group=4)


def test_an_older_checkpoint_goes_on_without_groups(ran):
    saved = checkpoints.read(checkpoints.listed(ran.folder_of("older"))[0]).manifest
    assert (saved.step, saved.monitor["batch_norm_group"]) == (6, False)


def test_a_restart_keeps_the_group_and_turns_on_checkpointing(ran):
    assert {step["micro_batch"] for step in steps_of(ran.folder_of("restarted"))} == {8}
    saved = checkpoints.read(checkpoints.listed(ran.folder_of("restarted"))[0]).manifest
    assert saved.job["dsbatch"]["activation_checkpointing"]
    assert_plain(ran.folder_of("restarted"), toys.normalised, toys.of_2048, group=8)


def test_a_group_over_the_budget_is_recomputed_for_as_long_as_it_must_be(tmp_path):
    ran = on_gpus(tmp_path)
    steps = steps_of(ran.folder_of("tight"))
    peaks = [max(step["peak_bytes"]) for step in steps]
    assert all(peak <= step["budget_bytes"][0] for peak, step in zip(peaks, steps, strict=True))
    assert peaks[7] - peaks[5] > 2400 * 2**20
    assert_plain(ran.folder_of("tight"), toys.hungry, toys.of_2048, group=16)


def test_a_group_that_is_still_over_the_budget_stops_with_a_checkpoint_and_another_group(tmp_path):
    ran = on_gpus(tmp_path)
    assert '"batch_norm_group": ' in ran["too tight"]
    assert saved_steps(ran.folder_of("too tight")) == [len(steps_of(ran.folder_of("too tight")))]


def test_a_job_saves_by_the_clock_and_at_its_end_unless_told_not_to(ran):
    assert [saved_steps(ran.folder_of(name)) for name in ("by the clock", "at its end", "never")] == [
        [3, 2],
        [2],
        [],
    ]


def test_a_default_save_that_fails_costs_a_note(ran):
    assert "A checkpoint was skipped" in summary_of(ran.folder_of("full disk"))["notes"][0]
    assert_plain(ran.folder_of("full disk"), toys.small, toys.of_109)


def test_a_finished_model_is_not_given_up_for_an_older_checkpoint(ran):
    assert "finished at step 4, and its last checkpoint is step-2" in ran["stale"]
    assert_plain(ran.folder_of("stale"), toys.small, toys.of_109)


def test_a_stop_that_cannot_save_a_checkpoint_saves_the_weights(ran):
    assert "NVMe" in ran["weights only"]
    assert_plain(ran.folder_of("weights only"), toys.small, toys.of_109)


def test_other_data_of_the_same_length_leaves_the_run_alone(ran):
    assert "trained on other samples" in ran["other data"]
    assert (saved_steps(ran.folder_of("other data")), summary_of(ran.folder_of("other data"))["steps"]) == (
        [2],
        2,
    )


def test_sparse_and_expanded_buffers_are_moved_saved_and_resumed(ran):
    assert [step["cuts"] for step in steps_of(ran.folder_of("odd buffers"))] == [[2], [3], None, None]
    assert_plain(ran.folder_of("odd buffers"), toys.with_odd_buffers, toys.of_109)


def test_a_move_that_runs_out_of_memory_costs_a_note(ran):
    assert "The cuts did not move" in summary_of(ran.folder_of("no room to move"))["notes"][0]
    assert_plain(ran.folder_of("no room to move"), toys.small, toys.of_109)

"""Under its defaults, `attach` learns the same at any size, loses no sample, and ends no healthy job."""

import pytest
import torch

from dsbatch.records.step_log import read_steps
from tests.launched.harness import Cases


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("safe_defaults", tmp_path_factory.mktemp("defaults"))


@pytest.mark.parametrize(
    ("name", "micro_batch", "group", "note"),
    [
        ("larger", 16, 4, None),
        ("smaller", 8, 8, "stays a multiple of 8"),
        ("turned off", 16, False, None),
        ("older state", 16, False, None),
        ("saved group", 8, 4, None),
        ("tokens", 4, 4, "does not have the samples as its first axis"),
        ("functional", 4, None, "outside any BatchNorm module"),
        ("collated", 4, None, "collate_fn may pad"),
        ("streamed", 4, None, "come from a stream"),
        (("recomputed", 0), 8, 8, "Activation checkpointing was turned on"),
        (("recomputed", 2), 8, 8, "Activation checkpointing was turned on"),
        ("no budget", 4, None, None),
    ],
)
def test_the_weights_are_those_of_plain_pytorch(ran, name, micro_batch, group, note):
    result = ran[name]
    assert result["error"] < 1e-5
    assert (result["sizes"], result["group"]) == ([micro_batch] * 3, group)
    assert [note in each for each in result["notes"]] == ([True] if note else [])


def test_a_group_that_cannot_fit_names_a_smaller_one(ran):
    assert '"batch_norm_group": 4 is the next to try' in ran["no room"]


def test_a_stream_is_trained_once_or_refused(ran):
    assert 'stream="shared"' in ran["global shuffle"]
    assert 'stream="shared"' in ran["own shuffle"]
    assert (ran["declared"], ran["alike at first"]) == ((1, 96), (1, 89))
    assert ran["seeding itself"] == 2 * 1100


def test_unscaled_fp16_is_refused(ran):
    assert "Use ZeRO stage 1" in ran["fp16"]


def test_a_schedule_in_an_accelerate_loop_is_not_dropped(ran):
    found = ran["accelerate loop"]
    assert "scheduler=" in found["no scheduler"]
    assert (found["own scheduler"], found["scheduler"]) == ([0.1] * 3, [0.1, 0.05, 0.025])


def test_a_record_that_cannot_be_written_costs_a_note_and_damages_no_other(ran):
    [note] = ran["full disk"]
    assert "steps are missing" in note
    assert [step.step for step in read_steps(ran.folder / "full")] == [0, 2]


def test_a_rank_that_ran_out_of_memory_does_not_wait_for_one_that_failed(ran):
    assert "rank 1 failed (KeyError" in ran["both fail"]


def test_a_prepared_loader_and_scheduler_give_the_accelerate_loops_own_steps(ran):
    torch.testing.assert_close(*ran["prepared loader"], atol=1e-5, rtol=0)

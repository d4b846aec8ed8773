"""How many checkpointed blocks keep their activations, and at which micro-batch."""

from types import SimpleNamespace

import numpy as np
import pytest

from dsbatch.policy.plain_blocks import BlockChoice, fastest_choice, most_plain_blocks


def memory(in_flight=1):
    """It rests at 100 bytes, and needs 10 more for each sample."""
    return SimpleNamespace(
        resting_bytes=100, peak_bytes=lambda size: 100 + 10 * size, in_flight=in_flight, per_rank=8
    )


@pytest.mark.parametrize(("budget", "count"), [(100, 0), (171, 0), (173, 1), (221, 2), (459, 2), (461, 3)])
def test_blocks_are_plain_as_far_as_they_leave_headroom(budget, count):
    assert most_plain_blocks([20, 20, 100], 0, memory(), 2, budget) == count


def test_the_first_stage_of_a_pipeline_holds_several_micro_batches():
    assert [most_plain_blocks([20] * 8, 0, memory(stages), 2, 330) for stages in (1, 2, 4, 8)] == [4, 2, 1, 1]


def test_blocks_that_are_plain_already_are_in_the_measured_peak():
    assert most_plain_blocks([1000, 20], 1, memory(), 2, 173) == 2


def test_no_block_becomes_plain_if_none_could_be_measured():
    assert most_plain_blocks([0, 0], 0, memory(), 2, 10**9) == 0


@pytest.mark.parametrize(("smaller_seconds", "micro_batch"), [(1.1, 2), (1.4, 4)])
def test_a_smaller_micro_batch_is_chosen_if_its_plain_blocks_repay_it(smaller_seconds, micro_batch):
    fitting = [BlockChoice(2, np.array([8])), BlockChoice(4, np.array([2]))]
    current = BlockChoice(4, np.array([0]))
    choice = fastest_choice(current, {2: smaller_seconds, 4: 1}, fitting, np.array([8]))
    assert choice.micro_batch == micro_batch


def test_nothing_changes_for_too_small_a_gain():
    current = BlockChoice(4, np.array([0]))
    assert fastest_choice(current, {4: 1}, [BlockChoice(4, np.array([1]))], np.array([100])) is None

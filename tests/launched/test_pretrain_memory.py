"""Megatron's trainer under a memory budget, on emulated GPUs whose tensors take 100 times their size."""

import numpy as np
import pytest

from tests.launched.pretrain_runs import compared
from tests.launched.test_pretrain import EXPERTS, MASKS, PP, RECOMPUTED, SEQUENCE_LOSS

MODEL = "--num-layers 4 --seq-length 64 --max-position-embeddings 64 --global-batch-size 8"
AUX_LOSS = f"{EXPERTS} --moe-aux-loss-coeff 0.1"


def under_budget(folder, flags, budget, steps, ranks=1):
    flags = f"{MODEL} --train-iters {steps} --eval-interval 1000 --lr 0.03 {flags}"
    return compared(folder, flags, ranks, attach={"memory_budget": budget}, scale=100)


def is_within_budget(steps):
    return all(np.less_equal(step["peak_bytes"], step["budget_bytes"]).all() for step in steps)


def choice_of(step):
    return step["micro_batch"], step.get("checkpointed_layers")


def test_the_recomputed_layers_and_the_micro_batch_follow_the_budget(tmp_path):
    budget = [[0, "3GiB"], [13, "330MiB"]]
    run = under_budget(tmp_path, f"{MASKS} {RECOMPUTED} --micro-batch-size 1", budget, 18)
    assert choice_of(run.steps[12]) == (8, 0)
    assert run.sizes[-1] < 8 and choice_of(run.steps[-1])[1] != 0
    assert is_within_budget(run.steps)


def test_each_stage_of_a_pipeline_grows_within_its_budget(tmp_path):
    run = under_budget(tmp_path, f"{MASKS} {PP} {RECOMPUTED} --micro-batch-size 1", "600MiB", 14, ranks=2)
    assert choice_of(run.steps[-1]) == (4, 1)  # The first stage holds two micro-batches, and recomputes.
    assert is_within_budget(run.steps)


def test_a_job_that_keeps_its_sizes_for_its_loss_recomputes_fewer_layers(tmp_path):
    run = under_budget(tmp_path, f"{AUX_LOSS} {RECOMPUTED} --micro-batch-size 4", "800MiB", 9)
    assert choice_of(run.steps[-1]) == (4, 0) and is_within_budget(run.steps)


def test_such_a_job_gets_recomputation_where_it_exceeds_the_budget(tmp_path):
    run = under_budget(tmp_path, f"{AUX_LOSS} --micro-batch-size 4", "600MiB", 8)
    assert set(run.sizes) == {4} and 0 < run.steps[-1]["checkpointed_layers"] < 4
    assert is_within_budget(run.steps[1:])


@pytest.mark.parametrize("flags", ["", SEQUENCE_LOSS], ids=["dense", "experts"])
def test_a_replay_does_not_hold_the_activations_of_the_failed_forward(tmp_path, flags):
    run = under_budget(tmp_path, f"{flags} --micro-batch-size 4", "450MiB", 2)
    assert run.sizes[0] == 2 and run.steps[0]["replays"] == 1 and is_within_budget(run.steps)


def test_selective_recomputation_stays(tmp_path):
    run = under_budget(tmp_path, "--recompute-granularity selective --micro-batch-size 8", "600MiB", 4)
    assert run.sizes[-1] < 8 and not any(step.get("checkpointed_layers") for step in run.steps)

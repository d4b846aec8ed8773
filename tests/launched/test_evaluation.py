"""A Trainer's evaluation with an OOM on one rank, against the unmodified Trainer with enough memory."""

from itertools import product

import numpy as np
import pytest
from torch.utils._pytree import tree_leaves

from tests.launched.harness import GPUS, Cases
from tests.launched.test_attach_trainer import TOLERANCE, assert_same

NAMES = [
    *("ZeRO 0", "ZeRO 2", "ZeRO 3", "DDP", "only prediction", "own model", "negatives"),
    *("greedy", "beams", "constrained", "SFT", "DPO", "LLaVA", "Qwen2-VL"),
]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("evaluation", tmp_path_factory.mktemp("evaluation"))


def without_times(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "per_second"))}


@pytest.mark.parametrize(
    ("name", "is_on_gpus"), [*product(NAMES, [False]), ("greedy", True), ("Qwen2-VL", True)]
)
def test_the_predictions_and_the_metrics_are_the_unmodified_trainers(ran, tmp_path, name, is_on_gpus):
    ours, plain = (Cases("evaluation", tmp_path, kind=GPUS) if is_on_gpus else ran)[name]
    assert ours["replays"]
    assert without_times(ours["metrics"]) == pytest.approx(without_times(plain["metrics"]), abs=TOLERANCE)
    if name == "Qwen2-VL":  # Its logits at the padding depend on whether a call has any image.
        for run in ours, plain:
            logits, labels = run["predictions"]
            logits[labels == -100] = 0
    for found, expected in zip(*(tree_leaves(run["predictions"]) for run in (ours, plain)), strict=True):
        if expected is not None:
            np.testing.assert_allclose(found, expected, atol=10 * TOLERANCE, strict=True)
    if "weights" in plain:
        assert_same(ours, plain)


@pytest.mark.parametrize("name", ["greedy", "beams"])
def test_the_generated_sequences_did_differ_in_length(ran, name):
    generated, _ = ran[name][1]["predictions"]
    assert len({int((row > 1).sum()) for row in generated}) > 1


@pytest.mark.parametrize(("name", "cause"), [("spread", "no plain mean"), ("counting", "other values")])
def test_a_loss_that_would_change_in_parts_is_not_split(tmp_path, name, cause):
    message = Cases("evaluation", tmp_path, 1)[name]
    assert cause in message and "per_device_eval_batch_size" in message


def test_a_generate_with_a_users_logits_processor_is_not_split(tmp_path):
    assert "your logits_processor" in Cases("evaluation", tmp_path, 1)["own processor"]


def test_a_users_model_is_not_split_without_the_proof(tmp_path):
    assert "two samples do not fit together" in Cases("evaluation", tmp_path, 1)["unproven"]


@pytest.mark.parametrize("name", ["logits", "piles"])
def test_an_evaluation_that_is_too_large_for_its_gpu_runs(tmp_path, name):
    ours, plain = Cases("evaluation", tmp_path, 1, kind="emulated")[name]
    assert without_times(ours["metrics"]) == pytest.approx(without_times(plain["metrics"]), abs=TOLERANCE)
    assert ours["summary"]["evaluation_replays"]

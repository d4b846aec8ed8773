"""The monitor around a `train_step` that calls DeepSpeed's pipeline, against the unmodified run."""

import pytest

from tests.launched.harness import Cases


def monitored(name, folder):
    ours, plain = Cases("megatron_deepspeed", folder)[name]
    assert (ours["weights"] - plain["weights"]).abs().max() < 1e-5
    assert ours["losses"] == pytest.approx(plain["losses"], rel=1e-5)
    return ours


@pytest.mark.parametrize(("name", "replays"), [("two stages", True), ("data parallel", False)])
def test_the_pipeline_is_resized_and_keeps_its_clipping_its_ramp_up_and_its_evaluation(
    tmp_path, name, replays
):
    steps = monitored(name, tmp_path)["steps"]
    assert [step["global_batch"] for step in steps] == [8] * 2 + [16] * 6
    assert max(step["micro_batch"] for step in steps) > 2 and bool(steps[6]["replays"]) == replays


def test_a_masked_loss_keeps_the_sizes(tmp_path):
    run = monitored("masks", tmp_path)
    assert {step["micro_batch"] for step in run["steps"]} == {2} and "--eod-mask-loss" in run["notes"][0]


def test_without_deepspeeds_pipeline_it_is_left_alone_by_name(tmp_path):
    run = monitored("no pipeline", tmp_path)
    assert not run["steps"] and "--no-pipeline-parallel" in run["notes"][0]

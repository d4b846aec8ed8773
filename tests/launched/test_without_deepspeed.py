"""`attach_trainer` on one device, where DeepSpeed is not installed. test_attach_trainer.py has DDP."""

import subprocess
import sys

import pytest
import torch

from tests.launched.harness import GPUS, HERE, KIND, environment, steps_of
from tests.launched.test_attach_trainer import assert_same
from tests.launched.test_same_gradient import flat


def trained(folder, precision, kind):
    command = [sys.executable, HERE / "ranks/without_deepspeed.py", folder, precision]
    result = subprocess.run(command, env=environment(1, kind, forks=False), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-6000:]
    steps = steps_of(folder / "dsbatch")
    assert [step["replays"] for step in steps] == [0, 0, 0, 1, 0, 0]
    assert list(steps[2]["speedups"]) == ["checkpointing", "chunked_loss", "packing"], result.stderr[-2000:]
    return *torch.load(folder / "result.pt", weights_only=False), steps


def test_it_learns_what_the_unmodified_trainer_does(tmp_path):
    ours, plain, _ = trained(tmp_path, "fp32", KIND)
    assert_same(ours, plain)


@pytest.mark.parametrize(("precision", "kind"), [("bf16", KIND), ("fp16", GPUS)])
def test_so_it_does_under_autocast_and_a_loss_scaler(tmp_path, precision, kind):
    ours, plain, steps = trained(tmp_path, precision, kind)
    update = flat(plain["weights"]) - flat(plain["start"])
    assert (flat(ours["weights"]) - flat(plain["weights"])).norm() < 0.03 * update.norm()
    assert [step["step"] for step in steps if step["skipped"]] == ([1] if precision == "fp16" else [])

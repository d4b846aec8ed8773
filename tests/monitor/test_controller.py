import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.launches


@pytest.fixture(scope="module")
def ran():
    command = [sys.executable, "-m", "tests.monitor.own_loop"]
    return json.loads(subprocess.run(command, cwd=ROOT, capture_output=True, check=True).stdout)


def test_a_loop_of_its_own_needs_no_deepspeed(ran):
    assert not ran["has_deepspeed"]


def test_its_records_have_the_losses_of_whole_steps(ran):
    torch.manual_seed(0)
    data, model = torch.randn(7, 16, 4), torch.nn.Linear(4, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for number, (batch, step) in enumerate(zip(data, ran["steps"], strict=True)):
        optimizer.zero_grad()
        (loss := model(batch).square().mean()).backward()
        optimizer.step()
        assert (step["step"], step["global_batch"], step["loss"]) == (number, 16, pytest.approx(loss.item()))


def test_it_halves_the_micro_batch_until_the_step_runs(ran):
    step = ran["steps"][2]
    assert (step["micro_batch"], step["replays"], step["change"]["reason"]) == (4, 2, "out_of_memory")


def test_a_rebuilt_engine_is_measured_from_scratch_and_the_ban_is_gone(ran):
    assert [step["micro_batch"] for step in ran["steps"][3:]] == [4, 16, 16, 16]
    assert ran["steps"][4]["change"]["message"] == "the engine was rebuilt at other sizes"

"""`tune` on real programs, on two ranks under torchrun."""

import json

import pytest

from dsbatch.units import MIB
from tests.launched.harness import ROOT, environment

G, M, A = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
TORCHRUN = [
    "torchrun",
    "--standalone",
    "--nproc_per_node",
    2,
    ROOT / "tests/launched/ranks/programs.py",
]
MMENGINE = """
model = dict(type="Model")
train_dataloader = dict(batch_size=1, dataset=dict(type="Ones"), sampler=dict(type="DefaultSampler"))
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01), accumulative_counts=16)
train_cfg = dict(by_epoch=True, max_epochs=1000)
default_hooks = dict(checkpoint=None)
launcher = "pytorch"
work_dir = "work"
"""


@pytest.fixture
def tune(cli):
    def run(file, *command, more=()):
        options = ["--gpus", 2, "-o", "out", "--micro-batches", 16, "--timeout", 300, "--json"]
        variables = environment(2)
        # Only the Trainer needs the hook that `tune` puts on the path. Without it, the ranks can be forked.
        prefix = [] if command[0] == "trainer" else ["env", f"PYTHONPATH={variables['PYTHONPATH']}"]
        result = cli("tune", file, *options, *more, "--", *prefix, *TORCHRUN, *command, env=variables)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    return run


def check_gain(found):
    assert [(each["micro_batch"], each["accumulation"]) for each in found["candidates"]] == [(1, 16), (16, 1)]
    assert all(each["measured"] and max(each["peak_bytes"]) > MIB for each in found["candidates"])
    assert found["fastest"]["micro_batch"] == 16 and min(found["gain"], found["confirmed_gain"]) > 1.5


def test_a_deepspeed_script_that_never_ends(tune, write, tmp_path):
    found = tune(write({G: 32, M: 1}), "deepspeed", "{config}")
    check_gain(found)
    assert "RunningAvgSamplesPerSec" in (tmp_path / "out/trial-1/log.txt").read_text()
    assert json.loads((tmp_path / "out/best.json").read_text()) == {G: 32, M: 16}


def test_case_9_a_script_that_overrules_the_accumulation(tune, write):
    own, other = tune(write({M: 1, A: 16}), "deepspeed", "{config}", "--own-accumulation")["candidates"]
    assert own["measured"] and "accumulation 16, not 1" in other["error"]


def test_case_7_a_trainer_with_an_all_auto_file(tune, write, tmp_path):
    optimizer = {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}
    file = write({G: "auto", M: "auto", A: "auto", "zero_optimization": {"stage": 1}, "optimizer": optimizer})
    flags = ["--per_device_train_batch_size", 1, "--gradient_accumulation_steps", 16]
    found = tune(
        file, "trainer", "--deepspeed", file, "--output_dir", "{trial_dir}", *flags, more=["--iterations", 3]
    )
    check_gain(found)
    assert (tmp_path / "out/best.json").read_text() == file.read_text()
    assert found["best_command"][-4:] == [flags[0], "16", flags[2], "1"]
    assert "batch size per device = 16" in (tmp_path / "out/trial-1/log.txt").read_text()


def test_an_mmengine_runner(tune, write, tmp_path):
    found = tune(write(MMENGINE, "config.py"), "mmengine", "{config}")
    check_gain(found)
    assert "batch_size=16" in (tmp_path / "out/trial-1/log.txt").read_text()
    assert "batch_size=16," in (tmp_path / "out/best.py").read_text()

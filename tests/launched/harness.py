"""Launching real ranks: on GPUs if there are any, sharing one if there are too few, and else on CPU ranks.

A launch with `kind="emulated"` runs on the emulated GPUs wherever it is. `TEST_DEVICE=emulated` puts all the
launches there that name no kind.
"""

import atexit
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest
import torch

from dsbatch.device.cluster import SHARE_GPU_VARIABLE
from dsbatch.launching.devices import visible_gpus
from dsbatch.launching.launcher import free_port
from tests.emulated_gpu import driver

ROOT = Path(__file__).parents[2]
BIN = Path(sysconfig.get_path("scripts"))
TRAIN = ROOT / "launchers/train.py"
IN_TURN = ROOT / "tests/launched/jobs_in_turn.py"
TOYS = "tests.launched.toys"
DEVICE = "cuda" if os.environ.get("DS_ACCELERATOR") != "cpu" and visible_gpus() else "cpu"
KIND = os.environ.get("TEST_DEVICE", DEVICE)
GPUS = "cuda" if DEVICE == "cuda" else "emulated"
"""The kind for a launch that needs GPUs, and takes real ones if there are any."""


def shares_a_gpu(ranks, kind=KIND):
    """Setting the variable on CPU ranks tests the arrangement itself."""
    return SHARE_GPU_VARIABLE in os.environ or (kind == "cuda" and len(visible_gpus()) < ranks)


def environment(ranks, kind=KIND, first=(), **machine):
    """`first` has folders to import from before all others. `machine` describes the emulated GPUs."""
    variables = os.environ | {
        "DS_ACCELERATOR": kind,
        "PATH": os.pathsep.join([str(BIN), os.environ["PATH"]]),
    }
    folders = [*first, ROOT]
    if kind == "emulated":
        folder = tempfile.mkdtemp(prefix="emulated-machine-")
        atexit.register(shutil.rmtree, folder)
        variables |= driver.Machine(folder, gpus=ranks, **machine).variables()
        folders.append(driver.SITE)
    elif shares_a_gpu(ranks, kind):
        variables[SHARE_GPU_VARIABLE] = "1"
        folders.append(ROOT / "tests/launched/site")
    return variables | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def deepspeed_command(ranks, script, *arguments):
    # --num_gpus would discard CUDA_VISIBLE_DEVICES.
    has_enough = DEVICE == "cuda" and not shares_a_gpu(ranks)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if has_enough else None
    which = (
        ["--include", "localhost:" + ",".join(visible.split(",")[:ranks])]
        if visible
        else ["--num_gpus", ranks]
    )
    return [
        str(word) for word in (BIN / "deepspeed", *which, "--master_port", free_port(), script, *arguments)
    ]


def deepspeed(ranks, script, *arguments, exit_code=0):
    command = deepspeed_command(ranks, script, *arguments)
    result = subprocess.run(command, env=environment(ranks), capture_output=True, text=True, timeout=900)
    assert result.returncode == exit_code, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def start_ranks(ranks, script, *arguments, kind=KIND, first=(), **machine):
    """Start the ranks as a launcher would, without its imports of DeepSpeed. Returns their output."""
    common = environment(ranks, kind, first, **machine)
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    command = [sys.executable, ROOT / "tests/launched/forked.py", str(ranks), script, *arguments]
    result = subprocess.run(command, env=common, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-8000:]
    return result.stdout


def deepspeed_of(version):
    """The folders to import from first, for the "installed" or the "oldest" DeepSpeed."""
    folder = Path(sys.prefix, "oldest")
    if version == "oldest" and not folder.is_dir():
        pytest.skip("`make test` installs the oldest DeepSpeed")
    return [folder] * (version == "oldest")


def job(output_dir, *, global_batch=32, micro_batch=8, lr=0.05, clipping=0.0, extra=(), **section):
    """A job under SGD, as Adam would hide a wrong gradient scale."""
    return {
        "train_batch_size": global_batch,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": clipping,
        "optimizer": {"type": "SGD", "params": {"lr": lr, "momentum": 0.9}},
        **dict(extra),
        "dsbatch": {
            "model": f"{TOYS}:small",
            "dataset": f"{TOYS}:of_109",
            "output_dir": str(output_dir),
            **section,
        },
    }


def run_in_turn(ranks, folder, jobs, resizes=(), moves=None, kind=KIND):
    """Train several jobs in one launch.

    `resizes` gives the micro-batch to switch to before a step, and `moves` the cuts, by a job's folder.
    """
    moves = {name: list(by_step.items()) for name, by_step in (moves or {}).items()}
    (folder / "orders.json").write_text(json.dumps({"jobs": jobs, "resizes": list(resizes), "moves": moves}))
    start_ranks(ranks, IN_TURN, folder / "orders.json", kind=kind)


def steps_of(directory):
    return [json.loads(line) for line in (Path(directory) / "steps.jsonl").read_text().splitlines()]


def summary_of(directory):
    return json.loads((Path(directory) / "summary.json").read_text())


def weights_of(directory):
    return torch.load(Path(directory) / "model.pt", weights_only=True)

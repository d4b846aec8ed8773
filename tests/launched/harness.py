"""Launching real ranks: on GPUs where there are enough, else on CPU ranks."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from dsbatch.launching.launcher import free_port

ROOT = Path(__file__).parents[2]
BIN = Path(sysconfig.get_path("scripts"))
TRAIN = ROOT / "launchers/train.py"
IN_TURN = ROOT / "tests/launched/jobs_in_turn.py"
TOYS = "tests.launched.toys"


def device(ranks):
    return "cuda" if torch.cuda.device_count() >= ranks else "cpu"


def environment(ranks):
    path = os.pathsep.join([str(BIN), os.environ["PATH"]])
    return os.environ | {"DS_ACCELERATOR": device(ranks), "PYTHONPATH": str(ROOT), "PATH": path}


def deepspeed_command(ranks, script, *arguments):
    # --num_gpus would discard CUDA_VISIBLE_DEVICES.
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") if device(ranks) == "cuda" else None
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


def start_ranks(ranks, script, *arguments, first=()):
    """Start the ranks as a launcher would, without its imports of DeepSpeed. Returns their output.

    `first` has folders to import from before all others.
    """
    common = environment(ranks) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    common["PYTHONPATH"] = os.pathsep.join(map(str, [*first, ROOT]))
    command = [sys.executable, ROOT / "tests/launched/forked.py", str(ranks), script, *arguments]
    result = subprocess.run(command, env=common, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-8000:]
    return result.stdout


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


def run_in_turn(ranks, folder, jobs, resizes=()):
    """Train several jobs in one launch. `resizes` gives the micro-batch to switch to before a step."""
    (folder / "orders.json").write_text(json.dumps({"jobs": jobs, "resizes": list(resizes)}))
    start_ranks(ranks, IN_TURN, folder / "orders.json")


def steps_of(directory):
    return [json.loads(line) for line in (Path(directory) / "steps.jsonl").read_text().splitlines()]


def summary_of(directory):
    return json.loads((Path(directory) / "summary.json").read_text())


def weights_of(directory):
    return torch.load(Path(directory) / "model.pt", weights_only=True)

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
import time
from functools import cache
from pathlib import Path

import pytest
import torch

from dsbatch.device.cluster import SHARE_GPU_VARIABLE
from dsbatch.launching.devices import visible_gpus
from dsbatch.launching.launcher import free_port
from tests import fork_server
from tests.emulated_gpu import driver

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
BIN = Path(sysconfig.get_path("scripts"))
TRAIN = ROOT / "launchers/train.py"
TOYS = "tests.launched.toys"
DEVICE = "cuda" if os.environ.get("DS_ACCELERATOR") != "cpu" and visible_gpus() else "cpu"
KIND = os.environ.get("TEST_DEVICE", DEVICE)
GPUS = "cuda" if DEVICE == "cuda" else "emulated"
"""The kind for a launch that needs GPUs, and takes real ones if there are any."""


def shares_a_gpu(ranks, kind=KIND):
    """Setting the variable on CPU ranks tests the arrangement itself."""
    return SHARE_GPU_VARIABLE in os.environ or (kind == "cuda" and len(visible_gpus()) < ranks)


def environment(ranks, kind=KIND, first=(), *, forks=True, **machine):
    """`first` has folders to import from before all others. `machine` describes the emulated GPUs.

    With `forks`, launchers and ranks are forked from a server that has imported the libraries, and run on
    the tests' own clock. A test of imports or of the process tree turns that off.
    """
    variables = os.environ | {
        "DS_ACCELERATOR": kind,
        "PATH": os.pathsep.join([str(BIN), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join(map(str, [*first, ROOT, HERE / "site"])),
    }
    if kind == "emulated":
        folder = tempfile.mkdtemp(prefix="emulated-machine-")
        atexit.register(shutil.rmtree, folder)
        variables |= driver.Machine(folder, gpus=ranks, **machine).variables()
    elif shares_a_gpu(ranks, kind):
        variables[SHARE_GPU_VARIABLE] = "1"
    if forks and kind != "cuda":  # Real CUDA does not survive a fork.
        variables[fork_server.VARIABLE] = _server(kind, *first)
    return variables


@cache
def _server(kind, *first):
    # An emulated machine may later have fewer GPUs than at the import, but not more.
    return fork_server.start("tests.launched.preload:preload", environment(4, kind, first, forks=False))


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


def deepspeed(ranks, script, *arguments, exit_code=0, **options):
    command = deepspeed_command(ranks, script, *arguments)
    result = subprocess.run(
        command, env=environment(ranks, **options), capture_output=True, text=True, timeout=900
    )
    assert result.returncode == exit_code, result.stdout[-3000:] + result.stderr[-6000:]
    return result


def run_ranks(ranks, *command, kind=KIND, first=(), variables=(), **machine):
    """Run `python COMMAND` on each rank, as a launcher would. Returns the exit code and the output."""
    common = environment(ranks, kind, first, **machine) | dict(variables)
    common |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    common |= {"OMP_NUM_THREADS": "1", "WORLD_SIZE": str(ranks), "LOCAL_SIZE": str(ranks)}
    deadline = time.monotonic() + 900
    with tempfile.TemporaryFile("a+", errors="replace") as output:
        running = [
            subprocess.Popen(
                [sys.executable, *map(str, command)],
                env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
                stdout=output,
                stderr=output,
            )
            for rank in range(ranks)
        ]
        try:
            while None in (codes := [process.poll() for process in running]) and not any(codes):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.02)
        finally:
            for process in running:
                process.kill()
                process.wait()
        output.seek(0)
        return next(filter(None, codes), 0), output.read()


def start_ranks(ranks, *command, **options):
    """As `run_ranks`, for ranks that must succeed. Returns their output."""
    exit_code, output = run_ranks(ranks, *command, **options)
    assert exit_code == 0, output[-10_000:]
    return output


class Cases:
    """The results of the `CASES` in a module of `ranks/`. Each is launched when it is first asked for."""

    def __init__(self, module, folder, ranks=2, **options):
        self.folder = folder
        self._module = f"tests.launched.ranks.{module}"
        self._ranks = ranks
        self._options = options
        self._launched = set()
        self._results = {}

    def __getitem__(self, key):
        assert key not in self._launched or key in self._results, "this case has failed in an earlier test"
        if key not in self._results:
            self._launched.add(key)
            program = "-m", "tests.launched.ranks.one_case", self._module, repr(key), self.folder
            start_ranks(self._ranks, *program, **self._options)
            self._results[key] = torch.load(self.folder / "result.pt", weights_only=False)
        return self._results[key]

    def folder_of(self, key):
        """The folder that the case writes under its own name."""
        self[key]
        return self.folder / str(key)


def deepspeed_of(version):
    """The folders to import from first, for the "installed" or the "oldest" DeepSpeed."""
    folder = Path(sys.prefix, "oldest")
    if version == "oldest" and not folder.is_dir():
        pytest.skip("`make test` installs the oldest DeepSpeed")
    return [folder] if version == "oldest" else []


def current_megatron():
    """The folders to import from first, for a megatron-core that has the trainer."""
    folder = Path(sys.prefix, "megatron")
    if not folder.is_dir():
        pytest.skip("`make test` installs a current megatron-core")
    return [folder]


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


def train(config, ranks=2, *, resizes=(), moves=(), kind=KIND):
    """Train a job with dropout off, and return its output directory.

    `resizes` gives the micro-batch to switch to before a step, and `moves` the cuts.
    """
    orders = {"job": config, "resizes": list(dict(resizes).items()), "moves": list(dict(moves).items())}
    start_ranks(ranks, "-m", "tests.launched.ranks.scripted_job", json.dumps(orders), kind=kind)
    return Path(config["dsbatch"]["output_dir"])


def steps_of(directory):
    return [json.loads(line) for line in (Path(directory) / "steps.jsonl").read_text().splitlines()]


def summary_of(directory):
    return json.loads((Path(directory) / "summary.json").read_text())


def weights_of(directory):
    return torch.load(Path(directory) / "model.pt", weights_only=True)

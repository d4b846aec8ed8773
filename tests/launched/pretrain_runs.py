"""Launching Megatron's trainer on GPUs, and comparing two runs."""

import json
import re
from typing import NamedTuple

import pytest
import torch

from dsbatch.gpu_check.megatron import WITHOUT_EXTENSIONS
from tests.launched.harness import GPUS, current_megatron, run_ranks, steps_of

FLAGS = f"""
    --num-layers 2 --hidden-size 32 --num-attention-heads 4 --seq-length 16 --max-position-embeddings 16
    --micro-batch-size 2 --global-batch-size 16 --train-iters 8 --lr 0.1 --optimizer sgd --clip-grad 0
    --hidden-dropout 0 --attention-dropout 0 --vocab-size 127 {WITHOUT_EXTENSIONS}
    --num-workers 0 --log-interval 1 --eval-iters 1 --eval-interval 5
"""
"""SGD without clipping shows a wrong gradient scale, which Adam would hide."""
PROGRAM = "-m", "tests.launched.ranks.pretrain"
_LOGGED = r"(consumed samples|learning rate|global batch size|\w+.loss|loss value|grad norm): +([-+.\dE]+)"


class Run(NamedTuple):
    ranks: list
    logs: list
    steps: list
    output: str

    @property
    def sizes(self):
        return [step["micro_batch"] for step in self.steps]

    @property
    def notes(self):
        return self.ranks[0]["summary"]["notes"]


def words_of(flags):
    defaults = FLAGS.replace("--global-batch-size 16", "") if "schedule" in flags else FLAGS
    return [*defaults.split(), *flags.split()]


def launch(folder, flags, ranks=2, **orders):
    """Returns the exit code and the output."""
    folder.mkdir(exist_ok=True)
    if orders.get("attach") is not None:
        orders["attach"] = {"output_dir": str(folder), **orders["attach"]}
    command = *PROGRAM, json.dumps({"folder": str(folder), **orders}), *words_of(flags)
    return run_ranks(
        ranks, *command, kind="emulated" if "scale" in orders else GPUS, first=current_megatron()
    )


def pretrain(folder, flags, ranks=2, **orders):
    code, output = launch(folder, flags, ranks, **orders)
    assert code == 0, output[-8000:]
    return run_in(folder, output, ranks)


def run_in(folder, output, ranks=2):
    results = [torch.load(folder / f"rank-{rank}.pt", weights_only=False) for rank in range(ranks)]
    steps = steps_of(folder) if (folder / "steps.jsonl").exists() else []
    return Run(results, re.findall(_LOGGED, output), steps, output)


def distance(one, other):
    """The largest over the ranks, relative to `other`'s whole update."""
    return max(
        float((ours["after"] - theirs["after"]).norm() / (theirs["after"] - theirs["before"]).norm())
        for ours, theirs in zip(one.ranks, other.ranks, strict=True)
    )


def assert_same(ours, plain, tolerance=1e-5):
    assert distance(ours, plain) < tolerance
    assert plain.logs and [name for name, _ in ours.logs] == [name for name, _ in plain.logs]
    for (name, value), (_, expected) in zip(ours.logs, plain.logs, strict=True):
        last_digit = 0.0011 if name == "grad norm" else 0
        assert float(value) == pytest.approx(float(expected), rel=tolerance, abs=last_digit), name


def compared(folder, flags, ranks=2, *, attach=None, step=None, tolerance=1e-5, **orders):
    """Returns the monitored run, which must have the unmodified run's weights and logs."""
    plain = pretrain(folder / "plain", flags, ranks, step=step)
    ours = pretrain(folder / "monitored", flags, ranks, attach=attach or {}, step=step, **orders)
    assert_same(ours, plain, tolerance)
    return ours

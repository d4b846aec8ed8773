"""The main job on one rank with CUDA graphs, against plain DeepSpeed and against itself without them."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from functools import partial
from statistics import median
from typing import Any
from unittest.mock import patch

import torch

from dsbatch.gpu_check.in_turn import seconds_in_turn, started
from dsbatch.gpu_check.models import SHALLOW_RESNET, SHALLOW_WIDTHS, resnet18_widths
from dsbatch.gpu_check.paired_steps import StepCase, TakeStep, plain_steps
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.monitor import graph_capture
from dsbatch.monitor.loop import Monitor
from dsbatch.train.timed_steps import take_steps

_TARGET = 2.3


def main_job(setup: CheckSetup) -> CheckResult:
    global_batch = 4 if setup.is_small else 256
    rounds = 1 if setup.is_small else 12
    steps = 1 if setup.is_small else 16
    widths = SHALLOW_WIDTHS if setup.is_small else resnet18_widths(64)
    with _one_stage(setup, global_batch, 1, ["dsbatch.cuda_graphs=true"]) as monitor:
        list(take_steps(monitor, 2 * steps))
        ways: dict[str, TakeStep] = {"dsbatch": partial(next, take_steps(monitor, (1 + rounds) * steps))}
        for accumulation in (1, 2):
            case = StepCase(widths, 32, global_batch // accumulation, accumulation)
            ways[f"plain at {case.micro_batch}"] = plain_steps(case)
        times = seconds_in_turn(ways, rounds, steps)
    graphed_times = times.pop("dsbatch")
    plain_times = min(times.values(), key=median)
    ratio = median(plain / graphed for plain, graphed in zip(plain_times, graphed_times, strict=True))
    plain_seconds = median(plain_times)
    return CheckResult.against_target(
        setup,
        ratio >= _TARGET,
        f"{ratio:.2f} times plain DeepSpeed's best, which takes {1000 * plain_seconds:.1f} ms a step",
        str(_TARGET),
        seconds=median(graphed_times),
        plain_seconds=plain_seconds,
    )


def same_losses(setup: CheckSetup) -> CheckResult:
    """With accumulation, and under SGD, as Adam would hide a wrong sum of gradients."""
    micro_batch = 4 if setup.is_small else 32
    steps = 2 if setup.is_small else 5
    optimizer = json.dumps({"type": "SGD", "params": {"lr": 0.01}})
    job = [f"optimizer={optimizer}", "scheduler=null", "gradient_clipping=0", "dsbatch.monitor=null"]
    notes = io.StringIO()

    def losses(cuda_graphs: str) -> torch.Tensor:
        monitor = _one_stage(setup, micro_batch, 4, [*job, f"dsbatch.cuda_graphs={cuda_graphs}"])
        with monitor, redirect_stderr(notes):
            return torch.tensor([step.loss or torch.nan for step in take_steps(monitor, steps)])

    eager = losses("false")
    with _replaying_at_any_speed() as counts:
        graphed = losses("true")
    difference = float((graphed / eager - 1).abs().max())
    faults = {line: "without CUDA graphs" in line for line in notes.getvalue().splitlines()}
    faults["no micro-batch was replayed"] = setup.is_cuda and not counts["replays"]
    faults["the losses differ"] = not difference < 0.01
    return CheckResult.of(
        faults,
        f"the losses of {steps} steps, with {counts['replays']} graph replays, "
        f"are within {difference:.1e} of those without graphs",
        losses=[eager.tolist(), graphed.tolist()],
        graph_replays=counts["replays"],
    )


@contextmanager
def _replaying_at_any_speed() -> Iterator[Counter[str]]:
    """Keep a graph even where it is no faster than eager mode, and count its replays."""
    counts: Counter[str] = Counter()
    replay = graph_capture.CapturedPass.__call__

    def counted_replay(captured: graph_capture.CapturedPass, value: torch.Tensor) -> Any:
        counts["replays"] += 1
        return replay(captured, value)

    with (
        patch.object(graph_capture, "_LEAST_SPEED_UP", 0.0),
        patch.object(graph_capture.CapturedPass, "__call__", counted_replay),
    ):
        yield counts


def _one_stage(setup: CheckSetup, micro_batch: int, accumulation: int, overrides: list[str]) -> Monitor:
    settings = [
        f"train_batch_size={micro_batch * accumulation}",
        f"train_micro_batch_size_per_gpu={micro_batch}",
        "dsbatch.stages=1",
    ]
    if setup.is_small:
        settings.append(f"dsbatch.model={SHALLOW_RESNET}")
    return started("resnet18", [*settings, *overrides], ranks=1)[0]

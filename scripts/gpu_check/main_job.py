"""The main job on two stages, under a budget that drops and comes back."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from torch import distributed

from dsbatch.batch import Sizes
from dsbatch.device.memory import make_meter
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.jobs.job import Job, job_for, read_job
from dsbatch.records.run import summary_of
from dsbatch.records.step_log import read_steps
from dsbatch.runtime.setup import build_engine, prepare
from dsbatch.runtime.tasks.train import train
from dsbatch.runtime.timed_steps import time_and_peaks, timed_steps
from dsbatch.units import GIB, format_bytes
from scripts.gpu_check.result import Result


def resnet18(device: str, folder: Path) -> Result:
    return _train(device, folder, "resnet18", "resnet18", side=128 if device == "cuda" else 64, cut=8)


def vgg11(device: str, folder: Path) -> Result:
    """torchvision's classifier takes 2.5 GiB, and a budget matters only if activations take more."""
    if device == "cuda" and make_meter(current_device()).device_bytes > 15 * GIB:
        return _train(device, folder, "vgg11", "vgg11", side=128, cut=8)
    return _train(device, folder, "vgg11", "vgg11-cifar", side=64 if device == "cuda" else 40, cut=7)


def _train(device: str, folder: Path, template: str, model: str, side: int, cut: int) -> Result:
    large, return_step, step_count = (128, 10, 30) if device == "cuda" else (64, 4, 7)
    settings: dict[str, Any] = {
        "train_batch_size": 2 * large,
        "train_micro_batch_size_per_gpu": large,
        "optimizer.params.fused": "true",
        "dsbatch.model": model,
        "dsbatch.dataset": "mnist-5k",
        "dsbatch.image_size": side,
        "dsbatch.cuts": [cut],
        "dsbatch.max_steps": step_count,
        "dsbatch.output_dir": folder / model,
    }
    job = job_for(read_job(f"{template}-mnist", [f"{key}={value}" for key, value in settings.items()]), 2)
    tight = _budget_between(job, large // 8, large)
    schedule = [[0, "90%"], [1, tight], [return_step, "90%"]]
    train(replace(job, monitor={"memory_budget": schedule}))
    world().barrier()
    steps = read_steps(job.output_dir)
    sizes, losses = [step.micro_batch for step in steps], [step.loss for step in steps]
    over = [step.step for step in steps if step.fullest[0] > step.fullest[1]]
    finite = [loss for loss in losses if loss is not None]
    faults = {
        f"steps {over} exceeded the budget": over,
        "the budget did not make it shrink": "memory" not in (steps[1].change or {}).get("reason", ""),
        "a loss is not finite": finite != losses,
        "the loss did not fall": finite == losses and fmean(finite[-3:]) >= finite[0],
    }
    return Result.of(
        faults,
        f"{model}: micro-batch {sizes[0]}, {sizes[return_step - 1]} under {format_bytes(tight)}, "
        f"then {sizes[-1]}; loss {finite[0]:.2f} to {finite[-1]:.2f}",
        budget_bytes=tight,
        micro_batches=sizes,
        peak_bytes=[max(step.peak_bytes) for step in steps],
        replays=sum(step.replays for step in steps),
        samples_per_second=summary_of(steps)["samples_per_second"],
        backend=distributed.get_backend(),
    )


def _budget_between(job: Job, small: int, large: int) -> int:
    """Halfway between what the two micro-batches need on this machine."""
    prepared, meter = prepare(job), make_meter(current_device())
    built, growths = build_engine(job, prepared, is_real=False), []
    for size in (small, large):
        steps = timed_steps(built, prepared.train_set, Sizes(size, 2, 1), steps=1, warm_up=1)
        growths.append(time_and_peaks(steps)[1][distributed.get_rank()] - prepared.idle_bytes)
    stop_engine(built.engine)
    meter.release()
    # On a CPU the process keeps some of what this has taken, and the job starts from there.
    idle_bytes = meter.held_bytes() if built.engine.device.type == "cpu" else prepared.idle_bytes
    low, high = map(max, world().gather([idle_bytes + growth for growth in growths]))
    return int(low + high) // 2

"""The main job on two stages, under a budget that drops and comes back."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from torch import distributed

from dsbatch.batch import Sizes
from dsbatch.device.memory import make_meter
from dsbatch.gpu_check.images import dataset_name
from dsbatch.gpu_check.models import NARROW_RESNET18, NARROW_VGG11
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.job_files.job import Job, job_for, read_job
from dsbatch.records.run import summary_of
from dsbatch.records.step_log import read_steps
from dsbatch.train.ranks import train
from dsbatch.train.setup import build_engine, prepare
from dsbatch.train.timed_steps import time_and_peaks, timed_steps
from dsbatch.units import GIB, format_bytes


def resnet18(setup: CheckSetup) -> CheckResult:
    model = NARROW_RESNET18 if setup.is_small else "resnet18"
    return _train(setup, "resnet18", model, side=128, cut=8)


def vgg11(setup: CheckSetup) -> CheckResult:
    """torchvision's classifier takes 2.5 GiB, and a budget matters only if activations take more."""
    if setup.is_small:
        return _train(setup, "vgg11", NARROW_VGG11, side=64, cut=7)
    if make_meter(current_device()).device_bytes > 15 * GIB:
        return _train(setup, "vgg11", "vgg11", side=128, cut=8)
    return _train(setup, "vgg11", "vgg11-cifar", side=64, cut=7)


def _train(setup: CheckSetup, template: str, model: str, side: int, cut: int) -> CheckResult:
    large = 64 if setup.is_small else 128
    return_step = 3 if setup.is_small else 10
    settings: dict[str, Any] = {
        "train_batch_size": 2 * large,
        "train_micro_batch_size_per_gpu": large,
        "optimizer.params.fused": "true",
        "dsbatch.model": model,
        "dsbatch.dataset": dataset_name(side),
        "dsbatch.image_size": side,
        "dsbatch.cuts": [cut],
        "dsbatch.epochs": 10,
        "dsbatch.max_steps": 5 if setup.is_small else 30,
        "dsbatch.output_dir": setup.folder / template,
    }
    if setup.is_small:
        settings["optimizer.params.lr"] = 0.002
    job = job_for(read_job(f"{template}-mnist", [f"{key}={value}" for key, value in settings.items()]), 2)
    tight = _budget_between(job, large // 8, large)
    schedule = [[0, "90%"], [1, tight], [return_step, "90%"]]
    train(replace(job, monitor={"memory_budget": schedule}))
    world().barrier()
    steps = read_steps(job.output_dir)
    sizes = [step.micro_batch for step in steps]
    losses = [step.loss for step in steps]
    over = [step.step for step in steps if step.fullest[0] > step.fullest[1]]
    finite = [loss for loss in losses if loss is not None]
    faults = {
        f"steps {over} exceeded the budget": over,
        "the budget did not make it shrink": "memory" not in (steps[1].change or {}).get("reason", ""),
        "a loss is not finite": finite != losses,
        "the loss did not fall": finite == losses and fmean(finite[-3:]) >= finite[0],
    }
    return CheckResult.of(
        faults,
        f"{model.rpartition(':')[2]}: micro-batch {sizes[0]}, {sizes[return_step - 1]} "
        f"under {format_bytes(tight)}, then {sizes[-1]}; loss {finite[0]:.2f} to {finite[-1]:.2f}",
        budget_bytes=tight,
        micro_batches=sizes,
        peak_bytes=[max(step.peak_bytes) for step in steps],
        replays=sum(step.replays for step in steps),
        samples_per_second=summary_of(steps)["samples_per_second"],
        backend=distributed.get_backend(),
    )


def _budget_between(job: Job, small: int, large: int) -> int:
    """Halfway between what the two micro-batches need on this machine."""
    prepared = prepare(job)
    meter = make_meter(current_device())
    built = build_engine(job, prepared, is_real=False)
    growths = []
    for size in (small, large):
        steps = timed_steps(built, prepared.train_set, Sizes(size, 2, 1), steps=1, warm_up=1)
        growths.append(time_and_peaks(steps)[1][distributed.get_rank()] - prepared.idle_bytes)
    stop_engine(built.engine)
    meter.release()
    # On a CPU the process keeps some of what this has taken, and the job starts from there.
    idle_bytes = meter.held_bytes() if built.engine.device.type == "cpu" else prepared.idle_bytes
    low, high = map(max, world().gather([idle_bytes + growth for growth in growths]))
    return int(low + high) // 2

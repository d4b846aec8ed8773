"""The main job, as every rank runs it."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from dsbatch import records
from dsbatch.files import replacing
from dsbatch.jobs.job import Job
from dsbatch.models.layers import unsplit_state
from dsbatch.runtime.assembly import Assembly, assemble
from dsbatch.runtime.collectives import together
from dsbatch.runtime.engine.drivers import driver_for
from dsbatch.runtime.engine.startup import needs_zero_for_fp16
from dsbatch.runtime.engine.weights import collect_state, share_buffers
from dsbatch.runtime.machine import describe_machine
from dsbatch.runtime.monitor import Monitor, attach
from dsbatch.runtime.outset import plan_outset
from dsbatch.runtime.preparation import prepare
from dsbatch.runtime.progress import showing_progress
from dsbatch.runtime.scoring import accuracy
from dsbatch.terminal import say
from dsbatch.units import counted


def train(given: Job, *, overwrite: bool = False) -> None:
    is_first = distributed.get_rank() == 0
    with together():
        if is_first:
            records.check_run_directory(given.output_dir, overwrite=overwrite)
    prepared = prepare(given)
    outset = plan_outset(given, prepared)
    job, train_set, test_set = outset.job, prepared.train_set, prepared.test_set
    assembly = assemble(job, prepared)
    monitor = attach(
        assembly.engine,
        train_set,
        loss_fn=assembly.loss_fn,
        seed=job.seed,
        output_dir=job.output_dir,
        memory_budget=job.memory_budget,
    )
    monitor.expect(outset.expected)
    epoch_steps = math.ceil(len(train_set) / job.sizes.global_batch)
    all_epochs = job.epochs * epoch_steps if job.epochs else None
    total_steps = min(limit for limit in (all_epochs, job.max_steps) if limit is not None)
    notes = assembly.notes if job.monitor is not None else []
    if is_first:
        records.start_run(job.output_dir)
        _introduce(job, given, notes)

    samples, seconds = 0, 0.0
    with showing_progress(total_steps, enabled=is_first) as show:
        for step in take_steps(monitor, total_steps):
            samples, seconds = samples + step.samples, seconds + step.seconds
            show(step)

    share_buffers(assembly.engine)
    _save_model(job, assembly)
    is_complete = total_steps == all_epochs
    summary = {
        "test_accuracy": accuracy(driver_for(assembly.engine, assembly.loss_fn), test_set)
        if is_complete
        else None,
        "samples_per_second": samples / seconds if seconds else None,
        "steps": total_steps,
        "stages": job.stages,
        "cuts": job.cuts or [],
        "notes": notes,
        "job": given.config,
        "machine": describe_machine(),
    }
    with together():
        if is_first:
            records.write_summary(job.output_dir, summary)
            _conclude(job, summary)


def take_steps(monitor: Monitor, count: int) -> Iterator[records.Step]:
    """`count` steps, through as many epochs as that takes."""
    return islice((step for _ in range(count) for step in monitor.epoch()), count)


def _save_model(job: Job, assembly: Assembly) -> None:
    state = collect_state(assembly.engine, unsplit_state(assembly.engine.module))
    if distributed.get_rank() == 0:
        with replacing(job.output_dir / records.MODEL) as scratch, scratch.open("wb") as file:
            torch.save(state, file)


def _introduce(job: Job, given: Job, notes: list[str]) -> None:
    ranks = counted(distributed.get_world_size(), f"{get_accelerator().device_name().upper()} rank")
    layout = counted(job.stages, "stage")
    if job.cuts:
        layout += f", cuts {job.cuts}"
    if given.has_auto_stages or (job.cuts and not given.cuts):
        layout += ", planned from a profile"
    say(f"{job.model} on {job.dataset}: {ranks}, {layout}", "bold")
    say(str(job.sizes))
    for warning in job.warnings:
        say(f"warning: {warning}", "yellow")
    if needs_zero_for_fp16(job.config):
        say("fp16 runs at ZeRO 1, as DeepSpeed leaves the loss unscaled at ZeRO 0.", "dim")
    for note in notes:
        say(note, "dim")


def _conclude(job: Job, summary: dict[str, Any]) -> None:
    facts = [counted(summary["steps"], "step")]
    if summary["samples_per_second"]:
        facts.append(f"{summary['samples_per_second']:.0f} samples/s")
    if summary["test_accuracy"] is not None:
        facts.append(f"test accuracy {summary['test_accuracy']:.2%}")
    say(f"Done: {', '.join(facts)}. The records are in {job.output_dir}.", "bold green")

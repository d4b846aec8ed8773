"""Training a job, as every rank runs it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import distributed

from dsbatch.device.environment import report_start
from dsbatch.device.machine import describe_machine
from dsbatch.errors import DsbatchError
from dsbatch.files import replacing
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.attach import attach
from dsbatch.integrations.deepspeed.backends import backend_for
from dsbatch.integrations.deepspeed.weights import broadcast_buffers, gather_state_dict
from dsbatch.jobs.job import Job
from dsbatch.jobs.rules import needs_zero_for_fp16
from dsbatch.jobs.sizes import stage_choices
from dsbatch.monitor.loop import Monitor
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.records import checkpoints
from dsbatch.records.checkpoints import Manifest
from dsbatch.records.run import (
    MODEL_FILE,
    check_run_directory,
    read_steps,
    start_run,
    summary_of,
    write_summary,
)
from dsbatch.runtime import checkpoint
from dsbatch.runtime.auto_layout import choose_layout
from dsbatch.runtime.evaluate import accuracy
from dsbatch.runtime.progress import showing_progress
from dsbatch.runtime.setup import JobEngine, build_engine, prepare
from dsbatch.runtime.shared_folder import rank_without
from dsbatch.runtime.sigterm import handling_sigterm
from dsbatch.runtime.timed_steps import take_steps
from dsbatch.terminal import say
from dsbatch.units import counted


def train(given: Job, *, overwrite: bool = False, most_micro_batch: int | None = None) -> None:
    is_first = distributed.get_rank() == 0
    saved = _newest_checkpoint(given, overwrite)
    _check_output_is_shared(given, saved)
    prepared = prepare(given)
    layout = choose_layout(_as_saved(given, saved), prepared, saved.step if saved else 0, most_micro_batch)
    job = layout.job
    built = build_engine(job, prepared)
    engine, monitor_options = built.engine, (job.monitor or {}) | {"memory_budget": job.memory_budget}
    monitor = attach(
        engine,
        prepared.train_set,
        loss_fn=built.loss_fn,
        seed=job.seed,
        output_dir=job.output_dir,
        **monitor_options,
        **job.loader_options,
    )
    monitor.expect(layout.expected, most_micro_batch)
    if saved:
        checkpoint.load(job, saved, engine, monitor)
    notes = built.notes
    with handling_sigterm() as is_told_to_stop:
        if is_first:
            start_run(job.output_dir, monitor.steps_done)
            report_start()
            _introduce(job, given, monitor, notes)
        is_done = _take_all_steps(job, engine, monitor, is_told_to_stop)
    if not is_done:
        if is_first:
            say(
                f"Stopped after {counted(monitor.steps_done, 'step')}. Run it again to resume.",
                "bold",
            )
        return

    broadcast_buffers(engine)
    _save_model(job, built)
    is_complete = job.epochs is not None and monitor.epochs_done >= job.epochs
    score = accuracy(backend_for(engine, built.loss_fn), prepared.test_set) if is_complete else None
    with world().together():
        if is_first:
            summary = {
                "test_accuracy": score,
                **summary_of(read_steps(job.output_dir)),
                "steps": monitor.steps_done,
                "stages": job.stages,
                "cuts": job.cuts or [],
                "notes": notes,
                "job": given.config,
                "machine": describe_machine(world()),
            }
            write_summary(job.output_dir, summary)
            _conclude(job, summary)


def _newest_checkpoint(job: Job, overwrite: bool) -> Manifest | None:
    saved = None
    with world().together():
        if distributed.get_rank() == 0:
            check_run_directory(job.output_dir, job.runs_longer_than, overwrite=overwrite)
            saved, faults = (None, []) if overwrite else checkpoints.newest(job.output_dir)
            for fault in faults:
                say(f"warning: {fault} Using an earlier checkpoint.", "yellow")
            if saved:
                checkpoint.check_same_job(job, saved)
    return world().gather_objects(saved)[0]


def _check_output_is_shared(job: Job, saved: Manifest | None) -> None:
    """Check that all ranks see `output_dir`.

    Only rank 0 writes the records and the model, but every rank writes its part of a checkpoint.
    """
    if not (rank := rank_without(job.output_dir)):
        return
    cause = f"{rank} does not see the {job.output_dir} that rank 0 writes to"
    fix = "Set dsbatch.output_dir to a folder that all nodes share."
    if job.checkpoint_every or saved:
        raise DsbatchError(f"{cause}, so checkpoints cannot work. {fix}")
    if distributed.get_rank() == 0:
        say(f"warning: {cause}, so this run could not be resumed after a SIGTERM. {fix}", "yellow")


def _as_saved(job: Job, saved: Manifest | None) -> Job:
    """The job with the checkpoint's layout where it leaves that open, as other cuts change dropout masks."""
    if saved and not job.cuts and saved.gpus == distributed.get_world_size():
        stages = len(saved.cuts) + 1
        choices = stage_choices(job.config, saved.gpus) if job.has_auto_stages else {job.stages: job.sizes}
        if stages in choices:
            return job.with_layout(choices[stages], saved.cuts)
    return job


def _take_all_steps(job: Job, engine: Any, monitor: Monitor, is_told_to_stop: Callable[[], bool]) -> bool:
    """Train, and return True if the run finished, or False if a SIGTERM stopped it."""
    saved_at = monitor.steps_done

    def total() -> int:
        limits = (job.epochs and monitor.steps_until(job.epochs), job.max_steps)
        return min(limit for limit in limits if limit is not None)

    def save() -> None:
        nonlocal saved_at
        if saved_at != monitor.steps_done:
            checkpoint.save(job, engine, monitor)
            saved_at = monitor.steps_done

    try:
        with showing_progress(total, enabled=distributed.get_rank() == 0) as show:
            while monitor.steps_done < total():
                if is_told_to_stop():
                    save()
                    return False
                show(*take_steps(monitor, 1))
                if job.checkpoint_every and monitor.steps_done % job.checkpoint_every == 0:
                    save()
    except OutOfBudgetError:  # It is raised on all ranks, in the state after the last complete step.
        save()
        raise
    if job.checkpoint_every:
        save()
    return True


def _save_model(job: Job, built: JobEngine) -> None:
    state = gather_state_dict(built.engine)
    if distributed.get_rank() == 0:
        with replacing(job.output_dir / MODEL_FILE) as scratch, scratch.open("wb") as file:
            torch.save(state, file)


def _introduce(job: Job, given: Job, monitor: Monitor, notes: list[str]) -> None:
    ranks = counted(distributed.get_world_size(), f"{current_device().type.upper()} rank")
    layout = counted(job.stages, "stage")
    if job.cuts:
        layout += f", cuts {job.cuts}"
    if given.has_auto_stages or (job.cuts and not given.cuts):
        layout += ", planned from a profile"
    say(f"{job.model} on {job.dataset}: {ranks}, {layout}", "bold")
    say(str(monitor.sizes))
    if monitor.steps_done:
        say(f"Resuming from the checkpoint at step {monitor.steps_done}.")
    for warning in job.warnings:
        say(f"warning: {warning}", "yellow")
    if needs_zero_for_fp16(job.config):
        say("fp16 runs at ZeRO 1, as DeepSpeed leaves the loss unscaled at ZeRO 0.", "dim")
    for note in notes if job.monitor is not None else ():
        say(note, "dim")


def _conclude(job: Job, summary: dict[str, Any]) -> None:
    facts = [counted(summary["steps"], "step")]
    if summary["samples_per_second"]:
        facts.append(f"{summary['samples_per_second']:.0f} samples/s")
    if summary["test_accuracy"] is not None:
        facts.append(f"test accuracy {summary['test_accuracy']:.2%}")
    say(f"Done: {', '.join(facts)}. The records are in {job.output_dir}.", "bold green")

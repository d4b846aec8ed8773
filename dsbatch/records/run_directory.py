"""The `output_dir` of a job that dsbatch trains."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.files import is_within
from dsbatch.records import checkpoints
from dsbatch.records.names import MODEL_FILE, STEPS_FILE, SUMMARY_FILE
from dsbatch.records.ownership import OutputDirectory
from dsbatch.records.run import read_summary

_FIX = "choose another directory with --set dsbatch.output_dir=DIR"


class _Job(Protocol):
    @property
    def output_dir(self) -> Path: ...

    @property
    def weights(self) -> Path | None: ...

    def runs_longer_than(self, config: dict[str, Any]) -> bool: ...


def claim_run_directory(job: _Job) -> AbstractContextManager[OutputDirectory]:
    """Refuse a directory that is in use, or where the run would destroy a file of the user's."""
    names = STEPS_FILE, SUMMARY_FILE, MODEL_FILE
    return OutputDirectory(job.output_dir, _FIX).claimed(names, [job.weights])


def check_run_directory(job: _Job, *, overwrite: bool) -> None:
    """Refuse a finished run, unless it has a checkpoint and the new job runs longer than the old one."""
    directory, saved = job.output_dir, checkpoints.listed(job.output_dir)
    if job.weights and any(is_within(job.weights, folder) for folder in saved):
        raise UnreadableError(
            f"{job.weights} is in a checkpoint that the run will delete. Move it elsewhere, or {_FIX}."
        )
    if overwrite or not (directory / SUMMARY_FILE).exists():
        return
    summary = read_summary(directory) or {}
    if not saved or not job.runs_longer_than(summary.get("job") or {}):
        raise DsbatchError(f"{directory} holds a finished run. Replace it with --overwrite, or {_FIX}.")
    if isinstance(steps := summary.get("steps"), int) and checkpoints.step_of(saved[0]) < steps:
        raise DsbatchError(
            f"The run in {directory} finished at step {steps}, and its last checkpoint is {saved[0].name}. "
            f"To train on, give its {MODEL_FILE} as dsbatch.weights, and {_FIX}."
        )


def start_run(output: OutputDirectory, *, replaces: bool) -> None:
    """Clear an earlier run's results, so that none is taken for this run's. `replaces` clears all of it."""
    if replaces:
        checkpoints.clear(output.path)
    for name in (SUMMARY_FILE, MODEL_FILE, *[STEPS_FILE] * replaces):
        output.remove(name)
    output.adopt(STEPS_FILE)
    (output.path / STEPS_FILE).touch()


def check_holds_no_job(directory: Path) -> None:
    """For `attach`, whose records would be taken for those of the job's summary and checkpoints."""
    if OutputDirectory(directory).owns(SUMMARY_FILE) or checkpoints.listed(directory):
        raise DsbatchError(f"{directory} holds a run of `dsbatch train`. Choose another output_dir.")

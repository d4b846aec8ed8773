"""What runs and sweeps leave on disk. docs/records.md describes each field."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from dsbatch.errors import DsbatchError
from dsbatch.files import cannot_write, check_writable, write_atomically
from dsbatch.records import checkpoints
from dsbatch.records.json_io import FORMAT, build, parse, read_text, write_json
from dsbatch.records.step_breakdown import Breakdown, mean_breakdown

STEPS_FILE = "steps.jsonl"
SUMMARY_FILE = "summary.json"
MODEL_FILE = "model.pt"


@dataclass(frozen=True)
class Step:
    """One optimizer step."""

    step: int
    epoch: int
    loss: float | None
    """The mean over the step's samples; None if it was not finite."""
    lr: float
    seconds: float
    samples: int
    global_batch: int
    micro_batch: int
    accumulation: int
    data_parallel: int
    peak_bytes: list[int]
    budget_bytes: list[int]
    change: dict[str, str] | None = None
    replays: int = 0
    """How many times the step ran out of memory before it succeeded."""
    split_seconds: Breakdown | None = None
    split_estimated: bool | None = None
    """True if the step's parts were not timed, so that its breakdown is scaled from the last timed step."""
    skipped: bool | None = None
    """True if its fp16 gradients overflowed, so that it made no update."""

    @property
    def fullest(self) -> tuple[int, int]:
        """The peak and the budget of the rank that has the least headroom."""
        ranks = zip(self.peak_bytes, self.budget_bytes, strict=False)
        return max(ranks, key=lambda rank: rank[0] - rank[1], default=(0, 0))


@dataclass(frozen=True)
class _SummaryFields:
    """The fields of a summary that reports compute with, and whose types are therefore checked."""

    test_accuracy: float | None = None
    notes: list[str] | None = None


def summary_of(steps: Sequence[Step]) -> dict[str, Any]:
    """The throughput and the mean step-time breakdown.

    The breakdown leaves out skipped steps, and also the first step that was not skipped, which is warm-up.
    """
    seconds, real = sum(step.seconds for step in steps), [step for step in steps if not step.skipped]
    return {
        "samples_per_second": sum(step.samples for step in steps) / seconds if seconds else None,
        "split_seconds": mean_breakdown(step.split_seconds for step in real[1:] or steps),
    }


def check_run_directory(
    directory: Path, runs_longer_than: Callable[[dict[str, Any]], bool], *, overwrite: bool
) -> None:
    """Refuse, before any work is done, a directory that cannot be written or holds a finished run.

    A finished run that has a checkpoint may continue, if the new job `runs_longer_than` the old one.
    """
    try:
        is_finished = (directory / SUMMARY_FILE).exists() and not overwrite
        if is_finished and not (checkpoints.listed(directory) and runs_longer_than(_job_of(directory))):
            raise DsbatchError(
                f"{directory} holds a finished run. Replace it with --overwrite, or choose another "
                "directory with --set dsbatch.output_dir=DIR."
            )
    except OSError as error:
        raise cannot_write(directory, error) from error
    check_writable(directory)


def _job_of(directory: Path) -> Any:
    return (read_summary(directory) or {}).get("job")


def start_run(directory: Path, steps_done: int) -> None:
    """Clear an earlier run's results, and at step 0 all its records, so that none is taken for this run's."""
    if not steps_done:
        checkpoints.clear(directory)
        write_atomically(directory / STEPS_FILE, b"")
    for name in (SUMMARY_FILE, MODEL_FILE):
        (directory / name).unlink(missing_ok=True)


def _line(step: Step) -> str:
    return json.dumps({"format": FORMAT, **vars(step)}) + "\n"


class StepLog:
    """Appends to `steps.jsonl`. The file stays open, as opening it can take longer than a short step."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None

    def append(self, step: Step) -> None:
        """Step 0 starts the file from scratch."""
        try:
            if not self._file or not step.step:
                self.close()
                self._directory.mkdir(parents=True, exist_ok=True)
                self._file = (self._directory / STEPS_FILE).open("ab" if step.step else "wb")
            self._file.write(_line(step).encode())
            self._file.flush()
        except OSError as error:
            raise cannot_write(self._directory / STEPS_FILE, error) from error

    def keep(self, count: int) -> None:
        """Drop the records from step `count` on."""
        self.close()
        if (self._directory / STEPS_FILE).exists():
            kept = (_line(step) for step in read_steps(self._directory) if step.step < count)
            write_atomically(self._directory / STEPS_FILE, "".join(kept).encode())

    def close(self) -> None:
        """The next `append` opens the file again."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # Each line was flushed, so `append` has raised any error already.
                file.close()

    __del__ = close


def read_steps(directory: Path) -> list[Step]:
    path = directory / STEPS_FILE
    lines = read_text(path).split("\n")
    steps = []
    for number, line in enumerate(lines, start=1):
        # A kill can truncate the last line.
        cut_short = number == len(lines) and line.startswith("{") and not _is_json(line)
        if line.strip() and not cut_short:
            where = f"{path}:{number}"
            steps.append(build(Step, parse(line, where), where))
    return steps


def write_summary(directory: Path, summary: Mapping[str, Any]) -> None:
    write_json(directory / SUMMARY_FILE, {"format": FORMAT, **summary})


def read_summary(directory: Path) -> dict[str, Any] | None:
    """The run's summary, or None if the run has not finished."""
    path = directory / SUMMARY_FILE
    if not path.exists():
        return None
    summary = parse(read_text(path), str(path))
    build(_SummaryFields, summary, str(path))
    return summary


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True

"""What runs and sweeps leave on disk. docs/records.md describes each field."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, BinaryIO

from dsbatch import checkpoints
from dsbatch.errors import DsbatchError
from dsbatch.files import cannot_write, check_writable, write_atomically
from dsbatch.split import Split, mean_split
from dsbatch.storage import FORMAT, build, damaged, has_type, parse, read_text, write_json

STEPS = "steps.jsonl"
SUMMARY = "summary.json"
MODEL = "model.pt"
CANDIDATES = "candidates.json"
BEST = "best.json"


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
    """How often the step ran out of memory before it went through."""
    split_seconds: Split | None = None
    split_estimated: bool | None = None
    """True if its parts were not timed, so that its time is divided as that of the last timed step."""
    skipped: bool | None = None
    """True if its fp16 gradients overflowed, so that it made no update."""

    @property
    def fullest(self) -> tuple[int, int]:
        """The peak and the budget of the rank that has the least room."""
        ranks = zip(self.peak_bytes, self.budget_bytes, strict=False)
        return max(ranks, key=lambda rank: rank[0] - rank[1], default=(0, 0))


@dataclass(frozen=True)
class Candidate:
    """One layout and set of sizes in a sweep or a plan. What is not known is None."""

    stages: int
    micro_batch: int
    global_batch: int
    data_parallel: int | None = None
    accumulation: int | None = None
    cuts: list[int] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    seconds_per_step: float | None = None
    peak_bytes: list[int] | None = None
    idle_bytes: list[int] | None = None
    budget_bytes: list[int] | None = None
    measured: bool = False
    pareto: bool = False
    error: str | None = None
    headroom_bytes: list[int] | None = None
    """What predicted peaks must have to spare."""
    extrapolated: bool | None = None
    cut_gap: float | None = None
    """The share by which other cuts might be quicker; 0 where none can."""
    predicted_seconds_per_step: float | None = None
    predicted_peak_bytes: list[int] | None = None
    tensor_parallel: int | None = None
    idle_share: float | None = None
    parts_bytes: dict[str, int] | None = None
    """What the highest of an estimate's peaks is made of."""
    split_seconds: Split | None = None
    trial: int | None = None
    metric: float | None = None
    """What a tuning read from the log."""
    score: float | None = None
    """What it compares. Higher is better."""
    out_of_memory: bool | None = None
    log: str | None = None
    logged_peak_bytes: list[int] | None = None
    """The peak that a tuned program logged. It leaves out the CUDA context, so it is a lower bound."""
    excluded: str | None = None
    """Why it must not be recommended, whatever its speed."""

    @property
    def has_figures(self) -> bool:
        return not self.error and (self.score is not None or bool(self.seconds_per_step and self.peak_bytes))

    @property
    def samples_per_second(self) -> float:
        assert self.seconds_per_step
        return self.global_batch / self.seconds_per_step

    @property
    def merit(self) -> float:
        return self.samples_per_second if self.score is None else self.score

    @property
    def highest_peak_bytes(self) -> int:
        assert self.peak_bytes
        return max(self.peak_bytes)

    @property
    def fits(self) -> bool:
        return self.has_figures and self.has_room and not self.excluded

    @cached_property
    def has_room(self) -> bool:
        peaks = self.peak_bytes or self.logged_peak_bytes or ()
        ranks = zip(peaks, self.budget_bytes or (), self.headroom_bytes or repeat(0), strict=False)
        return all(peak + spare <= budget for peak, budget, spare in ranks)

    def as_dict(self) -> dict[str, Any]:
        values = {spec.name: getattr(self, spec.name) for spec in fields(self)}
        return {key: value for key, value in values.items() if key != "error" or value}


def summary_of(steps: Sequence[Step]) -> dict[str, Any]:
    """The split leaves out skipped steps, and the first of the others, which warms up."""
    seconds, real = sum(step.seconds for step in steps), [step for step in steps if not step.skipped]
    return {
        "samples_per_second": sum(step.samples for step in steps) / seconds if seconds else None,
        "split_seconds": mean_split(step.split_seconds for step in real[1:] or steps),
    }


def best_name(source: str) -> str:
    """For the best version of a user's own file."""
    return f"best{Path(source).suffix or '.sh'}"


def check_run_directory(
    directory: Path, outlasts: Callable[[dict[str, Any]], bool], *, overwrite: bool
) -> None:
    """Refuse, before any work is done, a directory that cannot be written or holds a finished run.

    One that has a checkpoint goes on, if the new job `outlasts` the old.
    """
    try:
        is_finished = (directory / SUMMARY).exists() and not overwrite
        if is_finished and not (checkpoints.listed(directory) and outlasts(_job_of(directory))):
            raise DsbatchError(
                f"{directory} holds a finished run. Replace it with --overwrite, or choose another "
                "place with --set dsbatch.output_dir=DIR."
            )
    except OSError as error:
        raise cannot_write(directory, error) from error
    check_writable(directory)


def _job_of(directory: Path) -> Any:
    return (read_summary(directory) or {}).get("job")


def start_run(directory: Path, steps_done: int) -> None:
    """Clear what an earlier run left beyond that, so that it is never taken for this one's."""
    if not steps_done:
        checkpoints.clear(directory)
        write_atomically(directory / STEPS, b"")
    for name in (SUMMARY, MODEL):
        (directory / name).unlink(missing_ok=True)


def _line(step: Step) -> str:
    return json.dumps({"format": FORMAT, **vars(step)}) + "\n"


class StepLog:
    """Adds lines to a run's steps. The file stays open, as opening it can take longer than a short step."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._file: BinaryIO | None = None

    def append(self, step: Step) -> None:
        """Step 0 starts the file from scratch."""
        try:
            if not self._file or not step.step:
                self.close()
                self._directory.mkdir(parents=True, exist_ok=True)
                self._file = (self._directory / STEPS).open("ab" if step.step else "wb")
            self._file.write(_line(step).encode())
            self._file.flush()
        except OSError as error:
            raise cannot_write(self._directory / STEPS, error) from error

    def keep(self, count: int) -> None:
        """Drop the records from step `count` on."""
        self.close()
        if (self._directory / STEPS).exists():
            kept = (_line(step) for step in read_steps(self._directory) if step.step < count)
            write_atomically(self._directory / STEPS, "".join(kept).encode())

    def close(self) -> None:
        """The next `append` opens the file again."""
        file, self._file = self._file, None
        if file:
            with suppress(OSError):  # Each line was flushed, so `append` has raised any error already.
                file.close()

    __del__ = close


def read_steps(directory: Path) -> list[Step]:
    path = directory / STEPS
    lines = read_text(path).split("\n")
    steps = []
    for number, line in enumerate(lines, start=1):
        cut_short = number == len(lines) and line.startswith("{") and not _is_json(line)  # By a kill.
        if line.strip() and not cut_short:
            where = f"{path}:{number}"
            steps.append(build(Step, parse(line, where), where))
    return steps


def write_summary(directory: Path, summary: Mapping[str, Any]) -> None:
    write_json(directory / SUMMARY, {"format": FORMAT, **summary})


def read_summary(directory: Path) -> dict[str, Any] | None:
    """The run's summary, or None if the run has not finished."""
    path = directory / SUMMARY
    if not path.exists():
        return None
    summary = parse(read_text(path), str(path))
    for name, kind in (("test_accuracy", float | None), ("notes", list[str] | None)):
        if not has_type(summary.get(name), kind):
            raise damaged(str(path), f'"{name}" has a wrong value')
    return summary


def write_best(directory: Path, job: Mapping[str, Any] | None) -> None:
    if job:
        write_json(directory / BEST, job)
    else:
        (directory / BEST).unlink(missing_ok=True)


def write_candidates(directory: Path, candidates: Sequence[Candidate], about: Mapping[str, Any]) -> None:
    listed = [candidate.as_dict() for candidate in candidates]
    write_json(directory / CANDIDATES, {"format": FORMAT, **about, "candidates": listed})


def read_candidates(directory: Path) -> tuple[list[Candidate], dict[str, Any]]:
    """The candidates, and whatever else the file says about their sweep."""
    path = directory / CANDIDATES
    about = parse(read_text(path), str(path))
    return candidates_of(about.pop("candidates", None), path), about


def notes_of(about: Mapping[str, Any]) -> list[str]:
    listed = about.get("notes")
    return [str(note) for note in listed] if isinstance(listed, list) else []


def candidates_of(listed: Any, path: Path) -> list[Candidate]:
    if not has_type(listed, list[dict[str, Any]]):
        raise damaged(str(path), 'it has no list of "candidates"')
    return [build(Candidate, item, f"{path}, candidate {n}") for n, item in enumerate(listed, 1)]


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True

"""What runs and sweeps leave on disk. docs/records.md describes each field."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, asdict, dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.files import cannot_write, check_writable, write_atomically

FORMAT = 1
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


@dataclass(frozen=True)
class Candidate:
    """One layout and set of sizes in a sweep. What is not known is None."""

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

    @property
    def has_figures(self) -> bool:
        return not self.error and bool(self.seconds_per_step and self.peak_bytes)

    @property
    def samples_per_second(self) -> float:
        assert self.seconds_per_step
        return self.global_batch / self.seconds_per_step

    @property
    def highest_peak_bytes(self) -> int:
        assert self.peak_bytes
        return max(self.peak_bytes)

    @property
    def fits(self) -> bool:
        pairs = zip(self.peak_bytes or (), self.budget_bytes or (), strict=False)
        return self.has_figures and all(peak <= budget for peak, budget in pairs)

    def as_dict(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if key != "error" or value}


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, (json.dumps(content, indent=2) + "\n").encode())


def check_run_directory(directory: Path, *, overwrite: bool) -> None:
    """Refuse, before any work is done, a directory that holds a finished run or cannot be written."""
    try:
        if (directory / SUMMARY).exists() and not overwrite:
            raise DsbatchError(
                f"{directory} holds a finished run. Replace it with --overwrite, or choose another "
                "place with --set dsbatch.output_dir=DIR."
            )
    except OSError as error:
        raise cannot_write(directory, error) from error
    check_writable(directory)


def start_run(directory: Path) -> None:
    """Clear an earlier run's records, so that they are never taken for this one's."""
    for name in (SUMMARY, MODEL):
        (directory / name).unlink(missing_ok=True)
    write_atomically(directory / STEPS, b"")


def append_step(directory: Path, step: Step) -> None:
    """Add a line to the run's steps. Step 0 starts the file anew."""
    path = directory / STEPS
    try:
        if step.step == 0:
            directory.mkdir(parents=True, exist_ok=True)
        with path.open("a" if step.step else "w") as file:
            file.write(json.dumps({"format": FORMAT, **vars(step)}) + "\n")
    except OSError as error:
        raise cannot_write(path, error) from error


def read_steps(directory: Path) -> list[Step]:
    path = directory / STEPS
    lines = _read_text(path).split("\n")
    steps = []
    for number, line in enumerate(lines, start=1):
        cut_short = number == len(lines) and line.startswith("{") and not _is_json(line)  # By a kill.
        if line.strip() and not cut_short:
            where = f"{path}:{number}"
            steps.append(_build(Step, _parse(line, where), where))
    return steps


def write_summary(directory: Path, summary: Mapping[str, Any]) -> None:
    write_json(directory / SUMMARY, {"format": FORMAT, **summary})


def read_summary(directory: Path) -> dict[str, Any] | None:
    """The run's summary, or None if the run has not finished."""
    path = directory / SUMMARY
    if not path.exists():
        return None
    summary = _parse(_read_text(path), str(path))
    for name, kind in (("test_accuracy", float | None), ("notes", list[str] | None)):
        if not _has_type(summary.get(name), kind):
            raise _damaged(str(path), f'"{name}" has a wrong value')
    return summary


def write_candidates(directory: Path, candidates: Sequence[Candidate], about: Mapping[str, Any]) -> None:
    listed = [candidate.as_dict() for candidate in candidates]
    write_json(directory / CANDIDATES, {"format": FORMAT, **about, "candidates": listed})


def read_candidates(directory: Path) -> tuple[list[Candidate], dict[str, Any]]:
    """The candidates, and whatever else the file says about their sweep."""
    path = directory / CANDIDATES
    about = _parse(_read_text(path), str(path))
    listed = about.pop("candidates", None)
    if not _has_type(listed, list[dict[str, Any]]):
        raise _damaged(str(path), 'it has no list of "candidates"')
    return [_build(Candidate, item, f"{path}, candidate {n}") for n, item in enumerate(listed, 1)], about


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content), errors="replace")
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse(text: str, where: str) -> dict[str, Any]:
    try:
        content = json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise _damaged(where, f"it is not JSON ({error})") from error
    if not isinstance(content, dict) or "format" not in content:
        raise _damaged(where, 'it has no "format"')
    if content["format"] != FORMAT:
        raise UnreadableError(
            f"{where} has format {content['format']!r}, and this dsbatch reads {FORMAT}. Upgrade dsbatch."
        )
    return content


_Record = TypeVar("_Record", Step, Candidate)


def _build(kind: type[_Record], content: dict[str, Any], where: str) -> _Record:
    for spec in fields(kind):
        if spec.name not in content:
            if spec.default is MISSING and spec.default_factory is MISSING:
                raise _damaged(where, f'"{spec.name}" is missing')
        elif not _has_type(content[spec.name], spec.type):
            raise _damaged(where, f'"{spec.name}" has a wrong value')
    return kind(**{spec.name: content[spec.name] for spec in fields(kind) if spec.name in content})


def _has_type(value: Any, kind: Any) -> bool:
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_has_type(value, option) for option in arguments)
    if origin is list:
        return isinstance(value, list) and all(_has_type(item, arguments[0]) for item in value)
    if origin is dict:
        return isinstance(value, dict) and all(_has_type(item, arguments[1]) for item in value.values())
    if kind in (int, float):
        return isinstance(value, int | float) and abs(value) < math.ldexp(1, 1000)
    return kind is Any or isinstance(value, kind)


def _damaged(where: str, cause: str) -> UnreadableError:
    return UnreadableError(f"{where} is not a dsbatch record: {cause}. Restore it, or measure again.")

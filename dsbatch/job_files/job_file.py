"""The interface of a DeepSpeed config, a tool's job and a Megatron script, and `check` on any of them."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from dsbatch.batch import SizeError, Sizes
from dsbatch.errors import DsbatchError
from dsbatch.job_files.findings import GPUS, Placed, Setting, located
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.negatives import Negatives
from dsbatch.job_files.syntax.document import Document
from dsbatch.job_files.syntax.values import UnknownError
from dsbatch.units import counted

if TYPE_CHECKING:
    from dsbatch.job_files.scripts.script import LaunchScript

Changes = Mapping[str, Setting]
"""New values by key or flag. A nested key is a dotted path."""


@dataclass(frozen=True)
class ResizeRequest:
    """What `resize` is asked for."""

    layout: Layout
    sizes: dict[str, int] = field(default_factory=dict)
    """The batch sizes that the user names, as arguments for `solve`."""
    from_gpus: int | None = None
    """The world size that the file was written for, if the user gives it."""
    per_node: int | None = None


@dataclass(frozen=True)
class JobVerdict:
    job: "JobFile"
    layout: Layout
    sizes: Sizes | None
    """The sizes that the job would run with, or None if they cannot be determined."""
    findings: list[Placed]
    """A mark with an empty file name is in the file `job.name`."""

    @property
    def errors(self) -> list[Placed]:
        return [(finding, mark) for finding, mark in self.findings if finding.level == "error"]

    @property
    def warnings(self) -> list[str]:
        """The findings to repeat after an edit. The edit itself warns about the world size."""
        return [
            located(finding, mark)
            for finding, mark in self.findings
            if finding.level != "note" and finding.path != (GPUS,)
        ]


@dataclass(frozen=True)
class Resized:
    job: "JobFile"
    sizes: Sizes
    before: dict[str, int]
    """The original sizes as far as they are known, with the keys of `after`."""
    after: dict[str, int]
    """`Sizes.as_dict`, and the job's `reported_splits`."""
    warnings: list[str]


class JobFile(ABC):
    """A file that gives a job's batch sizes. A method may raise `UnknownError` for a value that it needs."""

    reported_splits: Collection[str] = ()
    """The parallel sizes that `generate` shows beside the batch sizes."""

    def __init__(self, source: "Document | LaunchScript") -> None:
        self.source = source
        self.name = source.name

    @abstractmethod
    def sizes(self, layout: Layout) -> Sizes | None: ...

    @abstractmethod
    def findings(self, layout: Layout) -> list[Placed]: ...

    @abstractmethod
    def summary(self, layout: Layout, sizes: Sizes | None) -> tuple[str, bool]:
        """What `check` says of a job without errors, and whether every value was known."""

    def json_fields(self, layout: Layout, sizes: dict[str, int] | None) -> dict[str, Any]:
        """The keys of `check --json` between "ok" and "findings"."""
        return {"sizes": sizes}

    def inputs(self) -> Collection[str]:
        """The other files that the job reads, which `generate` must not overwrite."""
        return ()

    def negatives(self) -> Negatives | None:
        return None

    def mentioned_sizes(self) -> Collection[str]:
        """The batch sizes that have a key in the file, even if its value is "auto"."""
        return ()

    @abstractmethod
    def learning_rate(self) -> float | None: ...

    @abstractmethod
    def sizes_before(self, request: ResizeRequest) -> dict[str, int]:
        """The sizes that the job has run with, as far as they are known."""

    @abstractmethod
    def parallel_sizes(self, request: ResizeRequest) -> dict[str, int]:
        """The new world size and parallel sizes, as arguments for `solve`."""

    @abstractmethod
    def allows(self, request: ResizeRequest, sizes: Sizes) -> bool:
        """True if the job's own rules accept these sizes."""

    @abstractmethod
    def changes_for(self, request: ResizeRequest, sizes: Sizes) -> Changes:
        """What `edited` needs for the job to run with these sizes."""

    @abstractmethod
    def edited(self, request: ResizeRequest, sizes: Sizes, changes: Changes) -> tuple["JobFile", list[str]]:
        """The edited job, and warnings about the edit. Raises if the file cannot be edited."""

    @abstractmethod
    def reviewed(self, request: ResizeRequest, resized: Resized, advice: list[str]) -> list[str]:
        """Check the edited job, and raise if it would fail. Returns every warning, `advice` included."""

    def with_working_fix(self, request: ResizeRequest, error: SizeError, wanted: dict[str, int]) -> SizeError:
        """`solve` knows only the arithmetic, so the job's own rules may refuse the sizes that it names."""
        return error

    def unknown_size(self, key: str) -> DsbatchError:
        return DsbatchError(f"{self.name}: {key} is unknown.")


def check(job: JobFile, layout: Layout) -> JobVerdict:
    findings = job.findings(layout)
    sizes = None
    with suppress(UnknownError, SizeError):
        sizes = job.sizes(layout)
    return JobVerdict(job, layout, sizes, findings)


def summary_for(program: str, sizes: Sizes | None, parallel: Mapping[str, int], *, is_complete: bool) -> str:
    """The summary of a job that `program` runs. `parallel` is as for `solve`, and is needed with `sizes`."""
    text = f"{'ok' if is_complete else 'no error in the known values'} for {program}"
    if not sizes:
        return text
    splits = [f"{name.upper()} {size}" for name, size in parallel.items() if name != GPUS and size > 1]
    return f"{text}, {sizes} ({' / '.join([counted(parallel[GPUS], 'GPU'), *splits])})"

"""Measure each combination of micro-batch, global batch and stages in a launch of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from dsbatch.errors import DsbatchError
from dsbatch.job_files.syntax.document import Document
from dsbatch.launching.devices import Placement
from dsbatch.plan.candidates import config_of, measure
from dsbatch.records.candidates import Candidate, read_candidates, write_best, write_candidates
from dsbatch.records.names import CANDIDATES_FILE
from dsbatch.records.ownership import OutputDirectory
from dsbatch.records.pareto import choose, mark_front

DEFAULT_HALVINGS = 6


@dataclass
class Sweep:
    job: Document
    placement: Placement
    output: OutputDirectory
    steps: int
    """Timed steps of each candidate, after the warm-up."""
    asked: list[Candidate]

    def __post_init__(self) -> None:
        self.done: list[Candidate] = []
        self._machine: dict[str, Any] | None = None

    @property
    def pending(self) -> list[Candidate]:
        finished = {_key(candidate) for candidate in self.done}
        return [candidate for candidate in self.asked if _key(candidate) not in finished]

    def resume(self) -> None:
        """Load the results in the directory. Raises if they are from another job, world size or device."""
        if not (self.output.path / CANDIDATES_FILE).exists():
            return
        self.done, about = read_candidates(self.output.path)
        if all(candidate.error for candidate in self.done):
            self.done = []  # The job itself failed, as with missing data, so no result is worth keeping.
            return
        self._machine = about.get("machine")
        is_other = about.get("kind", "sweep") != "sweep"
        if is_other or any(about.get(key) != value for key, value in self._identity().items()):
            held = "a plan or a tuning study" if is_other else "a sweep of another job, GPU count or device"
            raise DsbatchError(
                f"{self.output.path} holds {held}. Replace it with --overwrite, or choose another directory."
            )

    def run(self) -> Iterator[Candidate]:
        """Measure the pending candidates, saving the records after each one so that a sweep can resume."""
        for candidate in self.pending:
            measured, machine = measure(self.job, candidate, self.placement, self.steps)
            self.done.append(measured)
            self._machine = machine or self._machine
            self._write()
            yield self.done[-1]

    def _identity(self) -> dict[str, Any]:
        return {"job": self.job.data, "gpus": len(self.placement.slots), "device": self.placement.kind}

    def _write(self) -> None:
        self.done = mark_front(self.done)
        choices = choose(self.done)
        best = config_of(self.job.data, choices.fastest, len(self.placement.slots)) if choices else None
        about = {"kind": "sweep", **self._identity(), "machine": self._machine, "pending": len(self.pending)}
        write_best(self.output, best)
        write_candidates(self.output.path, self.done, about)


def _key(candidate: Candidate) -> tuple[int, int, int]:
    return candidate.stages, candidate.micro_batch, candidate.global_batch

"""Measure micro-batch × global batch × stages, each in a launch of its own.

An engine that is dropped leaves about 100 MB behind in its process, so only fresh ranks give a
candidate's own memory.
"""

import copy
import json
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from dsbatch import records
from dsbatch.batch import data_parallel, divisors, solve
from dsbatch.errors import DsbatchError
from dsbatch.files import check_writable
from dsbatch.jobs.document import Document, lookup
from dsbatch.jobs.job import job_for
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.sizes import SIZE_NAMES, launched_sizes, size_keys, stated_sizes
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job
from dsbatch.planning.pareto import choose, mark_front
from dsbatch.records import Candidate

MAX_CANDIDATES = 1000
_DEFAULT_MICRO_BATCHES = 6


def grid(
    job: Document,
    gpus: int,
    micro_batches: Sequence[int] = (),
    global_batches: Sequence[int] = (),
    stages: Sequence[int] = (),
) -> list[Candidate]:
    """Every combination, once. A list that is left out is the job's own value, or halvings of the batch."""
    total = stated_sizes(job.data).get("global_batch")
    global_batches = global_batches or [total or launched_sizes(job.data, Layout(gpus)).global_batch]
    stages = stages or [lookup(job.data, "dsbatch", "stages", default=1)]
    if len(stages) * len(global_batches) * max(1, len(micro_batches)) > MAX_CANDIDATES:
        raise DsbatchError(f"That is over {MAX_CANDIDATES} candidates, each a launch. Shorten the lists.")
    combinations = (
        (count, micro, total)
        for count, total in product(stages, global_batches)
        for micro in micro_batches or _halvings(max(1, total * count // gpus))
    )
    return [Candidate(*combination) for combination in dict.fromkeys(combinations)]


def _halvings(per_rank: int) -> list[int]:
    sizes = [per_rank]
    for size in reversed(divisors(per_rank)):
        if 2 <= size <= sizes[-1] // 2:
            sizes.append(size)
    return sorted(sizes[:_DEFAULT_MICRO_BATCHES])


@dataclass
class Sweep:
    job: Document
    placement: Placement
    directory: Path
    steps: int
    """Timed steps of each candidate, after the warm-up."""
    asked: list[Candidate]

    def __post_init__(self) -> None:
        self.done: list[Candidate] = []
        self._machine: dict[str, Any] | None = None
        check_writable(self.directory)

    @property
    def pending(self) -> list[Candidate]:
        finished = {_key(candidate) for candidate in self.done}
        return [candidate for candidate in self.asked if _key(candidate) not in finished]

    def resume(self) -> None:
        """Take up what the directory holds, if the same job made it."""
        if not (self.directory / records.CANDIDATES).exists():
            return
        self.done, about = records.read_candidates(self.directory)
        if not any(candidate.has_figures for candidate in self.done):
            self.done = []  # The fault was the job's, such as missing data, and there is nothing to lose.
            return
        self._machine = about.get("machine")
        if any(about.get(key) != value for key, value in self._identity().items()):
            raise DsbatchError(
                f"{self.directory} holds a sweep of another job, GPU count or device. "
                "Replace it with --overwrite, or choose another directory."
            )

    def run(self) -> Iterator[Candidate]:
        """Measure what is pending. The records are whole after each candidate."""
        for candidate in self.pending:
            self.done.append(self._measure(candidate))
            self._write()
            yield self.done[-1]

    def _measure(self, candidate: Candidate) -> Candidate:
        gpus = len(self.placement.slots)
        try:
            candidate = replace(candidate, data_parallel=data_parallel(gpus, pp=candidate.stages))
            config = self._config(candidate)
            job = job_for(Document(self.job.name, "", config), gpus)
            candidate = replace(candidate, accumulation=job.sizes.accumulation)
            config["dsbatch"].pop("monitor", None)
            with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
                result = Path(scratch, "result.json")
                orders = json.dumps(
                    {"steps": self.steps, "memory_budget": job.memory_budget, "result": str(result)}
                )
                launch_job(config, [f"--trial={orders}"], self.placement, subprocess.DEVNULL)
                measured = json.loads(result.read_text())
        except DsbatchError as error:
            return replace(candidate, error=str(error))
        self._machine = measured["machine"]
        return replace(candidate, measured=True, **measured["figures"])

    def _config(self, candidate: Candidate) -> dict[str, Any]:
        sizes = solve(
            len(self.placement.slots),
            pp=candidate.stages,
            global_batch=candidate.global_batch,
            micro_batch=candidate.micro_batch,
        )
        rest = {key: value for key, value in self.job.data.items() if key not in SIZE_NAMES}
        config: dict[str, Any] = size_keys(sizes) | copy.deepcopy(rest)
        section = config["dsbatch"]
        if section.get("stages", 1) != candidate.stages:
            section.pop("cuts", None)
        section["stages"] = candidate.stages
        if candidate.cuts:
            section["cuts"] = candidate.cuts
        return config

    def _identity(self) -> dict[str, Any]:
        return {"job": self.job.data, "gpus": len(self.placement.slots), "device": self.placement.kind}

    def _write(self) -> None:
        self.done = mark_front(self.done)
        if choices := choose(self.done):
            records.write_json(self.directory / records.BEST, self._config(choices.fastest))
        else:
            (self.directory / records.BEST).unlink(missing_ok=True)
        about = {**self._identity(), "machine": self._machine, "pending": len(self.pending)}
        records.write_candidates(self.directory, self.done, about)


def _key(candidate: Candidate) -> tuple[int, int, int]:
    return candidate.stages, candidate.micro_batch, candidate.global_batch

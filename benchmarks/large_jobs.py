"""What the monitor, its records and `report` cost in a very large job.

Targets: a settled step's decision in under 1 ms at 4,096 ranks, with one collective; a record of under 4 KB
at any world size; `report` on a million steps of 64 ranks in under 300 MiB.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dsbatch.batch import Sizes
from dsbatch.device.collectives import RankGroup
from dsbatch.monitor.backend import Backend, StepOutcome
from dsbatch.monitor.controller import Controller, StepCounts
from dsbatch.policy.budget import Budget
from dsbatch.policy.state import SizeLimits
from dsbatch.records.names import STEPS_FILE
from dsbatch.records.run import Step
from dsbatch.records.step_log import StepLog

_STAGES = 8
_STEP_SECONDS = 0.5


class SimulatedRanks(RankGroup):
    """Rank 0 of a large job, whose other ranks report its figures, each scaled by up to 1%."""

    def __init__(self, size: int) -> None:
        self.rank, self.size = 0, size
        self.collectives, self.seconds = 0, 0.0
        self._spread = np.random.default_rng(0).uniform(0.99, 1, size)

    def gather_array(self, values: Sequence[float]) -> np.ndarray:
        start = time.perf_counter()
        by_rank = np.outer(self._spread, values)
        if not self.collectives:  # The first has each rank's place in the pipeline.
            ranks, width = np.arange(self.size), max(1, self.size // _STAGES)
            by_rank[:, 1] = ranks // width
            by_rank[:, 2] = np.where(ranks + width < self.size, ranks + width, -1)
        elif len(values) > 4:  # That of a step starts with its time.
            by_rank[:, 0] = _STEP_SECONDS
        self.collectives += 1
        self.seconds += time.perf_counter() - start
        return by_rank.T


class IdleBackend(Backend):
    device, optimizer = torch.device("cpu"), None
    sizes = Sizes(1, 1, 1)

    def __init__(self, ranks: RankGroup) -> None:
        self.module, self.ranks = nn.Linear(2, 2), ranks
        self.sizes = Sizes(4, 16, max(1, ranks.size // _STAGES))


class Cost(NamedTuple):
    decision_seconds: float
    record_seconds: float
    """Making the record that the loop yields, with Python lists that have an entry for each rank."""
    collectives: int


class Job(Controller):
    def __init__(self, size: int) -> None:
        self._ranks = SimulatedRanks(size)
        self._idle, self._steps, self._record_seconds = IdleBackend(self._ranks), 0, 0.0
        super().__init__(self._idle, Budget.parse("90%"), SizeLimits())

    def step(self) -> Cost:
        """The controller's time, without the simulation's own."""
        start, collectives = time.perf_counter() - self._ranks.seconds, self._ranks.collectives
        self._idle.sizes = self.before_step(self._steps)
        self.start_step()
        counts = StepCounts(self._idle.sizes.global_batch, self._idle.sizes.per_rank)
        record = self.after_step(StepOutcome(2.345678, 0.001), counts)
        seconds = time.perf_counter() - self._ranks.seconds - start - self._record_seconds
        self._steps, self.record = self._steps + 1, record
        return Cost(seconds, self._record_seconds, self._ranks.collectives - collectives)

    def _record(self, *arguments: Any) -> Step:
        start = time.perf_counter()
        record = super()._record(*arguments)
        self._record_seconds = time.perf_counter() - start
        return record


def record_line(step: Step) -> bytes:
    with tempfile.TemporaryDirectory() as folder, closing(StepLog(Path(folder))) as log:
        log.append(step)
        return Path(folder, STEPS_FILE).read_bytes()


def time_decisions(sizes: Sequence[int], rounds: int) -> None:
    jobs = {size: Job(size) for size in sizes}
    steps = [{size: job.step() for size, job in jobs.items()} for _ in range(100 + rounds)][100:]
    for size in sizes:
        decisions, records, collectives = zip(*(each[size] for each in steps), strict=True)
        low, median, high = (1000 * each for each in statistics.quantiles(decisions))
        print(
            f"{size:,} ranks: a decision takes {median:.2f} ms (quartiles {low:.2f} to {high:.2f}) and "
            f"{max(collectives)} collective. A record takes {1000 * statistics.median(records):.2f} ms to "
            f"make, and {len(record_line(jobs[size].record)):,} bytes to store."
        )


def measure_report(count: int) -> None:
    job = Job(64)
    for _ in range(100):
        job.step()
    record = json.loads(record_line(job.record))
    with tempfile.TemporaryDirectory() as folder:
        with Path(folder, STEPS_FILE).open("w") as file:
            file.writelines(json.dumps(record | {"step": number}) + "\n" for number in range(count))
        for flags in ([], ["--html", f"{folder}/report.html"], ["--csv", "-"], ["--json"]):
            # The child's peak would start at this process's size, so a small process starts it.
            command = [sys.executable, "-c", _MEASURE, sys.executable, "-m", "dsbatch", "report", folder]
            start = time.perf_counter()
            kib = int(subprocess.check_output([*command, *flags]))
            seconds = time.perf_counter() - start
            print(f"report {' '.join(flags[:1])} on {count:,} steps: {kib // 1024} MiB, {seconds:.0f} s")


_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=500)
    parser.add_argument("--steps", type=int, default=1_000_000, help="of the log to report on; 0 for none")
    arguments = parser.parse_args()
    time_decisions([8, 64, 1024, 4096], arguments.rounds)
    if arguments.steps:
        measure_report(arguments.steps)


if __name__ == "__main__":
    main()

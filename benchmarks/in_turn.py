"""Engines that live in the same two ranks and take steps in turn, so that drift affects all alike."""

import time
from collections.abc import Callable, Sequence
from statistics import median
from typing import Any

from torch import distributed

from dsbatch.jobs.job import job_for, read_job
from dsbatch.monitor.loop import Monitor
from dsbatch.runtime.auto_layout import StartingLayout, choose_layout
from dsbatch.runtime.setup import build_engine, prepare
from dsbatch.runtime.tasks.train import monitor_of


def started(model: str, overrides: Sequence[str] = (), ranks: int = 2) -> tuple[Monitor, StartingLayout]:
    """The model's template on random images, started as `dsbatch train` starts it."""
    # The plain runs that it is compared with have no BatchNorm groups.
    settings = ["dsbatch.dataset=synthetic", "dsbatch.batch_norm_group=false", *overrides]
    job = job_for(read_job(f"{model}-mnist", settings), ranks)
    prepared = prepare(job)
    layout = choose_layout(job, prepared, tries_options=True)
    return monitor_of(layout, build_engine(layout.job, prepared), prepared), layout


def seconds_in_turn(turns: dict[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Each one's step times, after a round of warm-up. The order alternates."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(1 + rounds):
        for name in list(turns)[:: 1 if number % 2 else -1]:
            distributed.barrier()
            begin = time.perf_counter()
            turns[name]()
            times[name] += [time.perf_counter() - begin] * (number > 0)
    return times


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def report(line: str) -> None:
    if distributed.get_rank() == 0:
        print(line, flush=True)

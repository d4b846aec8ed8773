"""Engines that live in the same ranks and take steps in turn, so that drift affects all alike."""

from collections.abc import Callable, Mapping, Sequence

from torch import distributed

from dsbatch.device.timer import now
from dsbatch.job_files.job import job_for, read_job
from dsbatch.monitor.loop import Monitor
from dsbatch.train.auto_layout import StartingLayout, choose_layout
from dsbatch.train.ranks import monitor_of
from dsbatch.train.setup import build_engine, prepare


def started(model: str, overrides: Sequence[str] = (), ranks: int = 2) -> tuple[Monitor, StartingLayout]:
    """The model's template on random images, started as `dsbatch train` starts it."""
    # The plain runs that it is compared with have no BatchNorm groups.
    settings = ["dsbatch.dataset=synthetic", "dsbatch.batch_norm_group=false", *overrides]
    job = job_for(read_job(f"{model}-mnist", settings), ranks)
    prepared = prepare(job)
    layout = choose_layout(job, prepared, tries_options=True)
    return monitor_of(layout, build_engine(layout.job, prepared), prepared), layout


def seconds_in_turn(
    ways: Mapping[str, Callable[[], object]], rounds: int, steps: int = 1
) -> dict[str, list[float]]:
    """Each way's seconds a step, by round, after a round of warm-up. The order alternates.

    Within its turn of `steps` steps, a way is free to run ahead of the device.
    """
    times: dict[str, list[float]] = {name: [] for name in ways}
    for number in range(1 + rounds):
        for name in ways if number % 2 else reversed(list(ways)):
            distributed.barrier()
            started_at = now()
            for _ in range(steps):
                ways[name]()
            if number > 0:
                times[name].append((now() - started_at) / steps)
    return times

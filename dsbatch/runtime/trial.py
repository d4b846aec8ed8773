"""A few timed steps at fixed sizes, as every rank runs them for a sweep or a plan."""

import gc
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any

from torch import distributed

from dsbatch.batch import Sizes
from dsbatch.data.batches import full_steps
from dsbatch.errors import DsbatchError
from dsbatch.jobs.budget import Budget
from dsbatch.jobs.job import Job
from dsbatch.records import Step
from dsbatch.runtime.assembly import Assembly, assemble
from dsbatch.runtime.collectives import gather
from dsbatch.runtime.engine.drivers import driver_for
from dsbatch.runtime.machine import describe_machine
from dsbatch.runtime.memory import make_meter
from dsbatch.runtime.monitor import attach
from dsbatch.runtime.outset import plan_outset
from dsbatch.runtime.preparation import prepare
from dsbatch.runtime.training import take_steps
from dsbatch.split import mean_split
from dsbatch.storage import write_json

# The first step chooses kernels and makes the optimizer's state. The second grows the heap to hold both.
WARM_UP_STEPS = 2
_MOST_SKIPPED_STEPS = 100


def measure(job: Job, steps: int, memory_budget: Any, result: Path) -> None:
    prepared = prepare(job)
    job = plan_outset(job, prepared).job
    assembly = assemble(job, prepared, is_real=False)
    timed = timed_steps(assembly, prepared.train_set, job.sizes, steps, WARM_UP_STEPS, **job.loading)
    seconds, peaks = time_and_peaks(timed)
    allowed = Budget.parse(memory_budget or "100%").at(0, make_meter().device_bytes)
    idle, budgets = gather([prepared.idle_bytes, allowed])
    if distributed.get_rank() == 0:
        figures = {
            "cuts": job.cuts or [],
            "seconds_per_step": seconds,
            "peak_bytes": peaks,
            "split_seconds": mean_split(step.split_seconds for step in timed),
            "idle_bytes": [int(amount) for amount in idle],
            "budget_bytes": [int(amount) for amount in budgets],
        }
        write_json(result, {"figures": figures, "machine": describe_machine()})


def timed_steps(
    assembly: Assembly, dataset: Any, sizes: Sizes, steps: int, warm_up: int, **loading: Any
) -> list[Step]:
    """Full steps at `sizes`, without those that fp16 skipped."""
    driver_for(assembly.engine, assembly.loss_fn).resize(sizes)
    one_epoch = full_steps(dataset, (warm_up + steps) * sizes.global_batch, 0)
    monitor = attach(assembly.engine, one_epoch, loss_fn=assembly.loss_fn, **loading)
    monitor.time_every_step()
    taken = take_steps(monitor, warm_up + steps + _MOST_SKIPPED_STEPS)
    real = list(islice((step for step in taken if not step.skipped), warm_up + steps))
    del monitor, taken
    if loading.get("num_workers"):
        gc.collect()  # Ends the workers now, and not inside a later step.
    if len(real) < warm_up + steps:
        raise DsbatchError(
            f"More than {_MOST_SKIPPED_STEPS} steps overflowed in fp16, and such steps cannot be timed. "
            "Use a dynamic loss scale, a lower one, or bf16."
        )
    return real[warm_up:]


def time_and_peaks(steps: list[Step]) -> tuple[float, list[int]]:
    """The median, and each rank's highest."""
    peaks = [max(by_step) for by_step in zip(*(step.peak_bytes for step in steps), strict=True)]
    return median(step.seconds for step in steps), peaks

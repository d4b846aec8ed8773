"""One candidate of a sweep, as every rank runs it: a few timed steps at fixed sizes."""

from pathlib import Path
from statistics import median
from typing import Any

from torch import distributed
from torch.utils.data import Subset

from dsbatch.jobs.budget import Budget
from dsbatch.jobs.job import Job
from dsbatch.records import Step, write_json
from dsbatch.runtime.assembly import assemble, load_on_all_ranks
from dsbatch.runtime.collectives import gather
from dsbatch.runtime.machine import describe_machine
from dsbatch.runtime.memory import make_meter
from dsbatch.runtime.monitor import attach
from dsbatch.terminal import say

# The first step chooses kernels and makes the optimizer's state. The second grows the heap to hold both.
WARM_UP_STEPS = 2


def measure(job: Job, steps: int, memory_budget: Any, result: Path) -> None:
    train_set, _ = load_on_all_ranks(job, say)
    meter = make_meter()
    meter.release()
    idle_bytes = meter.held_bytes()
    assembly = assemble(job, train_set)
    if len(train_set) < job.sizes.global_batch:
        train_set = Subset(train_set, [index % len(train_set) for index in range(job.sizes.global_batch)])
    monitor = attach(assembly.engine, train_set, loss_fn=assembly.loss_fn, seed=job.seed)

    full: list[Step] = []
    while len(full) < WARM_UP_STEPS + steps:
        for step in monitor.epoch():
            if step.samples == step.global_batch:
                full.append(step)
            if len(full) == WARM_UP_STEPS + steps:
                break
    timed = full[WARM_UP_STEPS:]

    allowed = Budget.parse(memory_budget or "100%").at(0, meter.device_bytes)
    idle, budgets = gather([idle_bytes, allowed])
    if distributed.get_rank() == 0:
        figures = {
            "cuts": assembly.cuts,
            "seconds_per_step": median(step.seconds for step in timed),
            "peak_bytes": [max(peaks) for peaks in zip(*(step.peak_bytes for step in timed), strict=True)],
            "idle_bytes": [int(amount) for amount in idle],
            "budget_bytes": [int(amount) for amount in budgets],
        }
        write_json(result, {"figures": figures, "machine": describe_machine()})

"""The cases of test_block_release.py, on emulated GPUs."""

from functools import partial

import torch

from dsbatch.device.memory import make_meter
from dsbatch.integrations.deepspeed.accelerator import current_device
from dsbatch.units import MIB
from tests.emulated_gpu.driver import Machine
from tests.launched.harness import TOYS
from tests.launched.ranks.default_jobs import train
from tests.launched.ranks.speedups import attached

# Each of the model's four large layers saves 128 MiB at the largest micro-batch, 4.
WIDE = {"model": f"{TOYS}:wide", "dataset": f"{TOYS}:of_2048", "global_batch": 8, "micro_batch": 4}


def budgets(rooms_mib):
    """`rooms_mib` has the budgets above what a rank holds at its start, by their first step."""
    held_bytes = make_meter(current_device()).held_bytes()
    return [[step, held_bytes + room * MIB] for step, room in rooms_mib.items()]


def job(name, rooms_mib, steps, monitor=(), **section):
    monitor = {"memory_budget": budgets(rooms_mib)} | dict(monitor)
    train(name, monitor=monitor, max_steps=steps, **WIDE | {"activation_checkpointing": True} | section)


def with_a_neighbour(name):
    """After step 7 another process takes most of one GPU, so that step 8 runs out of memory."""

    def take_memory(monitor, step):
        if step == 7 and torch.distributed.get_rank():
            torch.cuda.empty_cache()
            Machine.inherited().hold(1, torch.cuda.mem_get_info()[0] - 100 * MIB)

    job(name, {0: 2000}, 10, after_step=take_memory)


def regularised(engine, batch):
    return engine(**batch).loss + 0 * sum(weight.detach().norm() for weight in engine.parameters())


JOBS = {
    "following": partial(job, rooms_mib={0: 2000, 12: 330, 30: 2000}, steps=32),
    "pipeline": partial(job, rooms_mib={0: 2000}, steps=12, stages=2, cuts=[4]),
    "none": partial(job, rooms_mib={0: 2000}, steps=12, monitor={"speedups": []}),
    "neighbour": with_a_neighbour,
}
CASES = {name: partial(run, name) for name, run in JOBS.items()}
unregrouped = partial(
    attached, length_fn=None, samples=112, max_tokens=None, memory_budget="2GiB", speedups=["checkpointing"]
)
CASES |= {("attach", stage): partial(unregrouped, stage) for stage in (2, 3)}
CASES["attach", "reads weights"] = partial(unregrouped, 3, loss_fn=regularised)

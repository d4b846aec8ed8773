"""The cases of test_block_release.py, on emulated GPUs."""

import itertools
from functools import partial

import deepspeed
import torch

import dsbatch
from dsbatch.device.memory import make_meter
from dsbatch.integrations.deepspeed.accelerator import current_device
from dsbatch.units import MIB
from tests.emulated_gpu.driver import Machine
from tests.launched import trainer_jobs as jobs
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
        if step == 0:
            monitor.resize(micro_batch=4)
        if step == 7 and torch.distributed.get_rank():
            torch.cuda.empty_cache()
            Machine.inherited().hold(1, torch.cuda.mem_get_info()[0] - 200 * MIB)

    job(name, {0: 2000}, 10, after_step=take_memory)


def resized(name):
    """At micro-batch 1 all layers can keep their activations, and at 4 only some."""

    def resize(monitor, step):
        if step in (0, 9):
            monitor.resize(micro_batch=4 if step else 1)

    job(name, {0: 400}, 16, after_step=resize)


def wide_llama(has_iterator):
    """Each of the ten layers saves 32 MiB, and the budget has 200 MiB for all."""
    model = jobs.llama(num_hidden_layers=10, intermediate_size=8192)
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config={"train_batch_size": 2})[0]
    tokens = torch.randint(3, jobs.WORDS, (256,), generator=torch.Generator().manual_seed(0))
    factors = itertools.repeat(1) if has_iterator else None

    def loss_fn(engine, batch):
        return engine(input_ids=batch, labels=batch).loss * (next(factors) if factors else 1)

    settings = {"memory_budget": budgets({0: 200}), "speedups": ["checkpointing"], "loss_kind": "as_loaded"}
    with dsbatch.attach(engine, [tokens] * 12, loss_fn=loss_fn, **settings) as monitor:
        return list(map(vars, monitor.epoch()))


def regularised(engine, batch):
    return engine(**batch).loss + 0 * sum(weight.detach().norm() for weight in engine.parameters())


JOBS = {
    "following": partial(job, rooms_mib={0: 2000, 12: 330, 30: 2000}, steps=32),
    "pipeline": partial(job, rooms_mib={0: 2000}, steps=12, stages=2, cuts=[4]),
    "none": partial(job, rooms_mib={0: 2000}, steps=12, monitor={"speedups": []}),
    "resized": resized,
    "neighbour": with_a_neighbour,
}
CASES = {name: partial(run, name) for name, run in JOBS.items()}
unregrouped = partial(
    attached, length_fn=None, samples=112, max_tokens=None, memory_budget="2GiB", speedups=["checkpointing"]
)
CASES |= {("attach", stage): partial(unregrouped, stage) for stage in (2, 3)}
CASES["attach", "reads weights"] = partial(unregrouped, 3, loss_fn=regularised)
CASES |= {("wide", has_iterator): partial(wide_llama, has_iterator) for has_iterator in (False, True)}

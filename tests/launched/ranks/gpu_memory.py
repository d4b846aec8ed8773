"""The cases of test_gpu_memory.py, on emulated GPUs where a step's tensor takes 4,096 times its size."""

import gc
import time
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import deepspeed
import pytest
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.utils import groups
from torch import distributed, nn
from torch.utils.data import TensorDataset

import dsbatch
from benchmarks import short_steps
from dsbatch.gpu_check.paired_steps import both_ways
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.monitor import measurement
from dsbatch.train.timed_steps import take_steps
from dsbatch.units import GIB
from tests.emulated_gpu import runtime
from tests.launched import clock

RANK, SCALE = distributed.get_rank(), 2**12
process = runtime.current
gpu = process.context(RANK).allocator
kept = []
measurement.POLL_SECONDS = 0
others = process.machine.hold(RANK, 0)


class Wide(nn.Module):
    """Holds 0.25 GiB a sample, several times over in backward. Each call waits, so larger is faster."""

    def forward(self, value):
        clock.spend(0.02 if len(value) > 1 else 0.005)
        return value + value[:, :1].expand(-1, 2**14).tanh()[:, :1]


def run(budget, count, micro_batch=16, stages=1, between=None, inside=None, samples=3200, hold=False):
    """`between(gpu, step)` runs before each step, and `inside(gpu, step)` in its forward passes."""
    gc.collect()
    groups.mpu = None
    torch.cuda.empty_cache()
    torch.manual_seed(0)
    layers, loss = (
        [nn.Linear(4, 4), Wide(), nn.Linear(4, 4), nn.Linear(4, 2)],
        nn.functional.cross_entropy,
    )
    model = nn.Sequential(*layers)
    if stages > 1:
        model = PipelineModule(layers, stages, loss_fn=loss, partition_method="uniform")
    config = {"train_batch_size": 32 // stages, "train_micro_batch_size_per_gpu": micro_batch}
    config |= {"optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def loss_fn(engine, batch):
        if inside:
            inside(gpu, monitor.steps_done)
        return loss(engine(batch[0]), batch[1])

    data = TensorDataset(torch.randn(samples, 4), torch.randint(2, (samples,)))
    monitor, steps = dsbatch.attach(engine, data, loss_fn=loss_fn, memory_budget=budget), []
    if hold:
        monitor.resize(micro_batch=micro_batch)
    for number in range(count):
        if between:
            between(gpu, number)
        gpu.most_reserved = 0
        with patch.object(process, "scale", SCALE):
            [step] = take_steps(monitor, 1)
        shown = world().gather_objects(max(gpu.most_reserved, gpu.reserved) + process.machine.context_bytes)
        steps.append(vars(step) | {"shown_bytes": shown, "fraction": gpu.fraction})
    stop_engine(engine)
    return steps


def evaluation(gpu, step):
    gpu.free(gpu.allocate(20 * GIB))


def evaluation_that_keeps_a_tensor(gpu, step):
    if step == 2:
        gpu.empty_cache()
        evaluation(gpu, step)
        kept.append(gpu.allocate(GIB // 8))
    if step == 8:
        gpu.free(kept.pop())


def large_short_step_then_a_longer_sample(gpu, step):
    if step in (2, 3):
        gpu.free(gpu.allocate({2: 8 * GIB + GIB // 2, 3: GIB}[step]))


def another_process(gpu, step):
    if step == 4:
        gpu.empty_cache()
    others.set(74 * GIB if RANK == 1 and 4 <= step < 10 else 0)


def autotuning(gpu, step):
    if step == 0:
        gpu.free(gpu.allocate(30 * GIB))


def autotuned():
    torch.backends.cudnn.benchmark = True
    return run("10GiB", 4, micro_batch=1, hold=True, inside=autotuning)


def too_small():
    with pytest.raises(dsbatch.DsbatchError) as caught:
        run("700MiB", 4)
    return str(caught.value)


def most_waits(step):
    counts = []
    for _ in range(3):
        before = process.synchronizations
        step()
        counts.append(process.synchronizations - before)
    return max(counts)


def settled(stages):
    with both_ways(short_steps.resnet18("cpu", stages, stages)) as (plain, monitored):
        added = world().gather_objects(short_steps.added_counts(plain, monitored, steps=10))
        steps = [vars(monitored()) for _ in range(10)]
        usual = most_waits(plain)
        waits = [most_waits(monitored) - usual]
        with patch.object(world(), "_mesh", None):  # As across machines.
            waits.append(most_waits(monitored) - usual)
        return {"added": added, "steps": steps, "waits": world().gather_objects(waits)}


def waited():
    world().gather([0])
    world().barrier()
    # A wait in a collective would now fail after a second.
    distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    began = time.monotonic()
    with world().together(may_be_slow=True):
        time.sleep(3 * (RANK == 1))
    distributed.distributed_c10d._set_pg_timeout(timedelta(minutes=5))
    return max(world().gather([time.monotonic() - began])[0])


held_small = partial(run, "10GiB", micro_batch=2, hold=True)
CASES = {
    "undisturbed": partial(held_small, 6),
    "evaluation": partial(held_small, 6, between=evaluation),
    "old cache": partial(held_small, 7, inside=large_short_step_then_a_longer_sample, samples=72),
    "pinned": partial(run, "15GiB", 62, between=evaluation_that_keeps_a_tensor),
    "pressure": partial(run, "100%", 18, between=another_process),
    "autotuning": autotuned,
    "too small": too_small,
    "waited": waited,
}
for stages in (1, 2):
    CASES["limit", stages] = partial(run, [[0, "5GiB"], [8, "60GiB"]], 16, stages=stages)
    CASES["settled", stages] = partial(settled, stages)

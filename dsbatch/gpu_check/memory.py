"""Real OOM errors, other processes, and the meter against an outside view."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import distributed, nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import dsbatch
from dsbatch.device.cuda_meter import nvml_gpu
from dsbatch.device.memory import free_bytes, make_meter
from dsbatch.device.meter import POLL_SECONDS
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.pipeline import CutPipeline
from dsbatch.integrations.deepspeed.startup import start_engine, stop_engine
from dsbatch.integrations.deepspeed.weights import collect_state
from dsbatch.monitor.loop import Monitor
from dsbatch.records.run import Step
from dsbatch.train.timed_steps import take_steps
from dsbatch.units import GIB, MIB, format_bytes

_GPU_TAKER = """
import torch
torch.empty(1, device="cuda")  # The context takes memory too.
held = torch.empty(torch.cuda.mem_get_info()[0] - {left_bytes}, dtype=torch.uint8, device="cuda")
"""
_CPU_TAKER = "held = b'x' * {taken_bytes}"


def _occupy(count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The host's memory counts only once it is written to. A GPU's counts at once."""
    allocate = torch.empty if device.type == "cuda" else torch.ones
    return allocate(count, dtype=dtype, device=device)


class _Ballast(nn.Module):
    """Saves `sample_bytes` of activations a sample. Each call waits, so a larger micro-batch is faster."""

    def __init__(self, sample_bytes: int, free_up_to: int = 0) -> None:
        super().__init__()
        self._sample_bytes = sample_bytes
        self._free_up_to = free_up_to

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        time.sleep(0.02)
        samples, width = value.shape
        count = samples * self._sample_bytes // 4 if samples > self._free_up_to else 0
        ballast = _occupy(count + width, value.dtype, value.device)
        return value * ballast[:width].fill_(1)


@contextmanager
def _monitored(
    ballast: _Ballast, micro_batch: int, budget: Any, stages: int = 1, zero: int = 0
) -> Iterator[tuple[Any, Monitor]]:
    torch.manual_seed(0)
    layers = [nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8), ballast, nn.Linear(8, 2)]
    config = {
        "train_micro_batch_size_per_gpu": micro_batch,
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "zero_optimization": {
            "stage": zero,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": 0,
        },
        "zero_allow_untested_optimizer": True,
    }
    engine = start_engine(
        lambda: CutPipeline(layers, [3], loss_fn=cross_entropy) if stages > 1 else nn.Sequential(*layers),
        config,
    )
    data = TensorDataset(torch.randn(1024, 8), torch.randint(2, (1024,)))

    def loss_fn(engine: Any, batch: Any) -> torch.Tensor:
        return cross_entropy(engine(batch[0]), batch[1])

    yield engine, dsbatch.attach(engine, data, loss_fn=loss_fn, memory_budget=budget, batch_norm_group=2)
    stop_engine(engine)
    make_meter(current_device()).release()


def recovery(setup: CheckSetup) -> CheckResult:
    """Rank 1 asks for more than the device has at micro-batch 8. The replay must equal a step at 4."""
    sample_bytes = free_bytes(current_device()) // 6 if setup.is_cuda else 2**50
    differences = []
    replays = []
    for stages, zero in ((2, 0), (1, 1), (1, 2), (1, 3)):
        weights = []
        for fails in (True, False):
            ballast = _Ballast(sample_bytes if fails and distributed.get_rank() == 1 else 0, free_up_to=4)
            with _monitored(ballast, 8, "100%", stages, zero) as (engine, monitor):
                if not fails:
                    monitor.resize(micro_batch=4)
                replays += [step.replays for step in take_steps(monitor, 1)]
                state = collect_state(engine, engine.module.state_dict(keep_vars=True)) or {}
                tensors = [tensor.detach().flatten().float().cpu() for tensor in state.values()]
                weights.append(torch.cat([torch.zeros(1), *tensors]))
        differences.append(max(world().gather([float((weights[0] - weights[1]).abs().max())])[0]))
    return CheckResult.of(
        {
            f"the steps had {replays} replays": replays != [1, 0] * 4,
            "the weights differ": max(differences) > 1e-6,
        },
        f"a pipeline and ZeRO 1 to 3 replayed the step, to within {max(differences):.2g} of an unbroken run",
        differences=differences,
    )


def allocator_limit(setup: CheckSetup) -> CheckResult:
    if not setup.is_cuda:
        return CheckResult("skipped", "only CUDA's allocator takes a limit")
    sample_bytes = free_bytes(current_device()) // 64
    with _monitored(_Ballast(0), 16, None) as (_, monitor):  # Makes cuBLAS's workspaces and NCCL's buffers.
        budget = max(list(take_steps(monitor, 2))[-1].peak_bytes) + 6 * sample_bytes
    with _monitored(_Ballast(sample_bytes), 16, budget) as (_, monitor):
        steps = list(take_steps(monitor, 4))
    highest = max(max(step.peak_bytes) for step in steps)
    return CheckResult.of(
        {
            "the first step was not stopped": not steps[0].replays,
            "a step exceeded the budget": highest > budget,
        },
        f"micro-batch 16 was stopped and ran at {steps[0].micro_batch}; "
        f"peak {format_bytes(highest)} of {format_bytes(budget)}",
    )


def other_process(setup: CheckSetup) -> CheckResult:
    """On a GPU it leaves room for a third of the micro-batch. On a CPU it must not starve the machine."""
    available_bytes = free_bytes(current_device())
    if setup.is_cuda:
        sample_bytes = available_bytes // 32
        taken_bytes = available_bytes - 5 * sample_bytes
        taker = _GPU_TAKER.format(left_bytes=5 * sample_bytes)
    else:
        sample_bytes = MIB
        taken_bytes = min(4 * GIB, available_bytes // 3)
        taker = _CPU_TAKER.format(taken_bytes=taken_bytes)

    def after_a_pause(count: int) -> list[Step]:
        time.sleep(POLL_SECONDS)
        return list(take_steps(monitor, count))

    def with_all_memory(count: int) -> list[Step]:
        """The monitor grows by timing its steps. A small check asks for the size, and sees if it stays."""
        if not setup.is_small:
            return after_a_pause(count)
        steps = after_a_pause(2)
        monitor.resize(micro_batch=16)
        return steps + after_a_pause(2)

    with _monitored(_Ballast(sample_bytes), 16, "100%") as (_, monitor):
        before = with_all_memory(8)
        make_meter(current_device()).release()  # Or the job would keep what it needs in its cache.
        command = [sys.executable, "-c", f"{taker}\nprint(flush=True)\ninput()"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
            if not (other.stdout and other.stdout.readline()):
                return CheckResult("failed", "the other process could not take the memory")
            during = after_a_pause(4)
            other.communicate(b"\n")
        after = with_all_memory(10)
    sizes = [steps[-1].micro_batch for steps in (before, during, after)]
    budgets = [step.budget_bytes[0] for step in (before[-1], during[-1], after[1])]
    faults = {
        "the budget did not follow": budgets[2] - budgets[1] < taken_bytes / 4,
        "it did not shrink": setup.is_cuda and sizes[1] >= 16,
        "it did not grow again": setup.is_cuda and sizes[2] < 16,
    }
    return CheckResult.of(
        faults,
        f"budget {' → '.join(map(format_bytes, budgets))}, micro-batch {' → '.join(map(str, sizes))}",
        replays=sum(step.replays for step in during),
    )


def meter_reading(setup: CheckSetup) -> CheckResult:
    """With nothing cached, the meter must show what NVML does, or on a CPU the kernel."""
    meter = make_meter(current_device())
    size = min(GIB // 2, free_bytes(current_device()) // 4)
    with _monitored(_Ballast(size // 32), 16, "90%") as (engine, monitor):
        list(take_steps(monitor, 2))
        meter.release()
        held = _occupy(size, torch.uint8, engine.device)
        meter_bytes = meter.held_bytes()
        outside_bytes = _outside_view(setup)
        del held
    if outside_bytes is None:
        reason = "NVML does not show this process apart from others"
        return CheckResult("skipped", reason, {"meter_bytes": meter_bytes})
    source = "NVML" if setup.is_cuda else "the kernel"
    return CheckResult.of(
        {"they differ": abs(meter_bytes - outside_bytes) > 64 * MIB},
        f"the meter reads {format_bytes(meter_bytes)}, and {source} {format_bytes(outside_bytes)}",
        meter_bytes=meter_bytes,
        outside_view_bytes=outside_bytes,
    )


def _outside_view(setup: CheckSetup) -> int | None:
    if not setup.is_cuda:
        return sum(mapping.rss for mapping in psutil.Process().memory_maps())
    gpu = nvml_gpu(torch.cuda.current_device())
    by_process = gpu.bytes_by_process() if gpu else {}
    return by_process.get(os.getpid(), next(iter(by_process.values())) if len(by_process) == 1 else None)


def evaluation(setup: CheckSetup) -> CheckResult:
    """A tensor far larger than the budget is made and freed between two steps."""
    size = free_bytes(current_device()) // 2 if setup.is_cuda else GIB
    with _monitored(_Ballast(4 * MIB), 16, None) as (_, monitor):
        usual = max(list(take_steps(monitor, 3))[-1].peak_bytes)
    with _monitored(_Ballast(4 * MIB), 16, usual + size // 2) as (engine, monitor):
        monitor.resize(micro_batch=16)
        list(take_steps(monitor, 3))
        _occupy(size, torch.uint8, engine.device)
        steps = list(take_steps(monitor, 3))
    highest = max(max(step.peak_bytes) for step in steps)
    return CheckResult.of(
        {"the peak rose": highest > usual + size // 8, "it shrank": steps[-1].micro_batch < 16},
        f"peak {format_bytes(highest)} after a tensor of {format_bytes(size)}, "
        f"and {format_bytes(usual)} without",
    )

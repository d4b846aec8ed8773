import mmap
import subprocess
import sys
import time

import psutil
import pytest
import torch

from dsbatch.device import glibc_heap
from dsbatch.device.activations import measuring_first_step
from dsbatch.device.cgroup import Cgroups
from dsbatch.device.cpu_meter import CpuMeter, SampledHighWater
from dsbatch.device.cuda_meter import CudaMeter
from dsbatch.units import MIB

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_a_meter_sees_a_peak_that_is_gone_by_the_end_of_the_step(device):
    meter = CpuMeter() if device == "cpu" else CudaMeter(0)
    torch.ones(MIB, dtype=torch.uint8, device=device)
    meter.release()
    meter.start_step()
    before = meter.held_bytes()
    torch.ones(300 * MIB, dtype=torch.uint8, device=device)
    meter.release()
    assert meter.peak_bytes() - before == pytest.approx(300 * MIB, abs=20 * MIB)
    meter.start_step()
    assert meter.peak_bytes() == pytest.approx(before, abs=20 * MIB)
    assert meter.held_bytes() < meter.reachable_bytes()


def test_ranks_of_one_machine_divide_it(monkeypatch):
    alone = CpuMeter()
    monkeypatch.setenv("LOCAL_SIZE", "4")
    assert CpuMeter().device_bytes == alone.device_bytes // 4


@pytest.mark.parametrize("free_bytes", [400 * MIB, 4000 * MIB])
def test_a_rank_can_reach_what_it_holds_and_its_part_of_what_is_free(monkeypatch, free_bytes):
    monkeypatch.setenv("LOCAL_SIZE", "4")
    meter = CpuMeter()
    memory = psutil.virtual_memory()._replace(available=free_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(Cgroups, "capped", lambda _, total, free: (total, free))
    assert meter.reachable_bytes() - meter.held_bytes() == pytest.approx(free_bytes / 4, abs=5 * MIB)


def test_the_sampler_sees_a_peak_that_lasts():
    sampler = SampledHighWater()
    before = sampler.read()
    with mmap.mmap(-1, 300 * MIB) as block:  # A tensor might reuse what earlier tests left in the heap.
        block[:: mmap.PAGESIZE] = bytes(300 * MIB // mmap.PAGESIZE)
        time.sleep(0.2)
    assert sampler.read() - before > 280 * MIB
    sampler.reset()
    assert sampler.read() - before < 20 * MIB


def test_the_first_step_counts_each_activation_once_and_no_weight():
    model = torch.nn.Sequential(torch.nn.Linear(100, 200), torch.nn.ReLU(), torch.nn.Linear(200, 1))
    optimizer = torch.optim.Adam(model.parameters())
    with measuring_first_step(model, optimizer, CpuMeter()) as memory:
        for _ in range(3):
            model(torch.ones(8, 100)).sum().backward()
        optimizer.step()
    assert memory.saved_bytes == 3 * 8 * (100 + 200) * 4
    assert memory.gradient_bytes == 4 * (101 * 200 + 201)


@pytest.mark.skipif(not glibc_heap.can_plug(), reason="needs glibc, and no limit on address space")
def test_a_fresh_start_keeps_new_tensors_out_of_the_holes_and_holds_no_memory():
    script = """
import torch
from dsbatch.device.glibc_heap import compact
from dsbatch.device.cgroup import Cgroups
from dsbatch.device.cpu_meter import CpuMeter
torch.empty(30 << 20, dtype=torch.uint8)  # Once it is freed, glibc takes smaller ones from the heap.
tensors = [torch.ones(4 << 20, dtype=torch.uint8) for _ in range(40)]
holes = [tensor.data_ptr() for tensor in tensors[1:-2:2]]
del tensors[1:-2:2]
meter = CpuMeter()
meter.release()
before = meter.held_bytes()
compact(meter.device_bytes)
assert meter.held_bytes() - before < 4 << 20
new = [torch.empty(1 << 20, dtype=torch.uint8) for _ in range(20)]
assert not any(0 <= tensor.data_ptr() - hole < 4 << 20 for tensor in new for hole in holes)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def trims_of(held, peak, **options):
    """The MiB that were held at each trim, in a step whose layers leave `held`. The budget is 900 MiB."""
    layer, now, trims = torch.nn.Linear(2, 2), 840, []
    figures = (amount * MIB for amount in (900, peak, 840))
    with glibc_heap.keeping_within(
        layer, lambda: now * MIB, *figures, on_trim=lambda: trims.append(now), **options
    ):
        for amount in held:
            now = amount
            layer(torch.ones(2))
    return trims


@pytest.mark.parametrize(
    ("peak", "options", "is_trimmed"),
    [
        (880, {}, not glibc_heap.can_plug()),
        (880, {"was_trimmed": True}, True),
        (850, {"was_trimmed": True}, False),
        (850, {"is_guess": True}, True),
    ],
)
def test_a_peak_that_is_a_guess_or_was_kept_low_by_trimming_is_trimmed(peak, options, is_trimmed):
    assert bool(trims_of([peak], peak, **options)) == is_trimmed


@pytest.mark.parametrize("shapes_vary", [False, True])
def test_a_heap_that_outgrows_its_expected_peak_is_trimmed_before_it_reaches_the_budget(shapes_vary):
    assert trims_of([852, 864, 852, 864], 864, shapes_vary=shapes_vary) == []
    assert trims_of([852, 864, 876, 888], 864, shapes_vary=shapes_vary) == [888]


def test_growth_after_the_last_layer_is_trimmed_too():
    layer, held, trims = torch.nn.Linear(2, 2), [864 * MIB], []
    figures = (amount * MIB for amount in (900, 864, 840))
    with glibc_heap.keeping_within(layer, lambda: held[-1], *figures, on_trim=lambda: trims.append(held[-1])):
        layer(torch.ones(2))
        held.append(888 * MIB)
    assert trims == [888 * MIB]


def test_far_from_the_budget_the_layers_get_no_hooks():
    layer = torch.nn.Linear(2, 2)
    with glibc_heap.keeping_within(layer, lambda: 0, 900 * MIB, 845 * MIB, 840 * MIB):
        assert not layer._forward_hooks

"""The CUDA meter on the emulated GPU. tests/launched/test_gpu_memory.py runs a monitor there."""

import math
import os
import random

import pytest
import torch

from dsbatch.device import nvml
from dsbatch.device.cuda_meter import CudaMeter, nvml_gpu
from dsbatch.device.memory import make_meter
from dsbatch.errors import DsbatchError
from dsbatch.units import GIB, MIB

CONTEXT_BYTES = 600 * MIB
OURS = 1
"""The machine's number for cuda:0."""


@pytest.fixture
def allocator(gpu):
    return gpu.context().allocator


def tensor_of(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def training(gpu, lengths, near_bytes=9 * GIB, device=0):
    """Steps of a small Transformer layer at these lengths. Yields the meter's peak for each."""
    torch.manual_seed(0)
    gpu.scale = 2000
    meter = CudaMeter(device)
    model = torch.nn.TransformerEncoderLayer(32, 2, 128, batch_first=True).to(device)
    optimizer = torch.optim.Adam(model.parameters())
    for length in lengths:
        meter.start_step(near_bytes)
        model(torch.ones(4, length, 32, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        yield meter.peak()


def lognormal_lengths(count):
    draw = random.Random(0)
    return [min(300, math.ceil(draw.lognormvariate(math.log(60), 0.6))) for _ in range(count)]


def test_with_changing_shapes_the_peak_follows_the_tensors_and_not_the_cache(gpu, allocator):
    for peak in training(gpu, sorted(lognormal_lengths(40))):
        allocated = allocator.statistics()["allocated_bytes"]["all"]["peak"]
        assert peak.floor_bytes == allocated + CONTEXT_BYTES
    assert allocator.reserved > 2 * allocated
    assert allocated < peak.total_bytes - CONTEXT_BYTES < 1.5 * allocated


def test_the_peak_is_enough_to_run_in(gpu, allocator, machine):
    lengths = lognormal_lengths(30)
    need = max(peak.total_bytes for peak in training(gpu, lengths))
    machine.hold(2, machine.total_bytes - need)
    assert len(list(training(gpu, lengths, device=1))) == 30
    assert allocator.most_reserved + CONTEXT_BYTES > need


def test_an_evaluation_between_steps_leaves_the_peak_as_it_was(gpu, allocator):
    peaks = []
    for peak in training(gpu, [60, 60, 60, 90, 90]):
        peaks.append(peak.total_bytes)
        allocator.free(allocator.allocate(20 * GIB))
    expected = [peak.total_bytes for peak in training(gpu, [60, 60, 60, 90, 90], device=1)]
    assert peaks == pytest.approx(expected, rel=0.1)


def test_steady_steps_keep_their_cache(gpu, allocator):
    flushes = [allocator.flushes for _ in training(gpu, [60] * 5)]
    assert flushes[0] == flushes[-1]


def test_work_after_every_step_does_not_cost_a_release_each_time(gpu, allocator):
    for _ in training(gpu, [60] * 20, near_bytes=70 * GIB):
        allocator.free(allocator.allocate(5 * GIB))
    assert allocator.flushes <= 2


def test_free_segments_that_cannot_be_released_count(allocator):
    meter = CudaMeter(0)
    allocator.reserved += 3 * GIB  # As the pool of a CUDA graph does.
    meter.release()
    assert meter.held_bytes() == 3 * GIB + CONTEXT_BYTES


@pytest.mark.parametrize(
    ("our_pid", "their_pid", "expected"),
    [
        (4_000_000, None, (GIB + CONTEXT_BYTES, 0)),
        (4_000_000, 1, (GIB + CONTEXT_BYTES, 0)),
        (None, None, (5 * GIB, 4 * GIB)),
    ],
    ids=["unlisted", "listed", "nothing listed"],
)
def test_a_neighbour_that_was_there_first_is_not_taken_for_us_in_a_container(
    gpu, machine, our_pid, their_pid, expected
):
    gpu.context().shown_as = our_pid
    gpu.context().allocator.allocate(GIB)
    machine.hold(OURS, 30 * GIB, their_pid)
    assert CudaMeter(0).held() == expected


def test_a_limit_holds_only_inside_its_block_and_keeps_the_users_own(allocator):
    meter = CudaMeter(0)
    torch.cuda.set_per_process_memory_fraction(0.5)
    assert meter.reachable_bytes() == 40 * GIB + CONTEXT_BYTES
    allocator.free(allocator.allocate(6 * GIB))
    with meter.limit(10 * GIB):
        held = allocator.allocate(8 * GIB)  # It fits once the cached segment is given up.
        with pytest.raises(torch.OutOfMemoryError):
            allocator.allocate(2 * GIB - 500 * MIB)  # The context counts too.
    allocator.free(held)
    assert allocator.fraction == 0.5
    with meter.limit(70 * GIB):
        assert allocator.fraction == 0.5


@pytest.mark.parametrize("own_pid", [os.getpid(), 4_000_000], ids=["visible", "hidden by a container"])
def test_what_lies_outside_the_allocator_is_ours_and_another_process_is_not(gpu, machine, own_pid):
    context = gpu.context()
    context.shown_as = own_pid
    meter = CudaMeter(0)
    context.allocator.allocate(GIB)
    assert (meter.reachable_bytes(), meter.held_bytes()) == (80 * GIB, GIB + 600 * MIB)
    other = machine.hold(OURS, 30 * GIB, shown_as=1)
    assert (meter.reachable_bytes(), meter.held_bytes()) == (50 * GIB, GIB + 600 * MIB)
    other.set(0)
    context.outside_bytes += 400 * MIB  # As when NCCL makes its buffers.
    context.tell_driver()
    assert (meter.reachable_bytes(), meter.held_bytes()) == (80 * GIB, GIB + 1000 * MIB)


def test_a_device_is_found_whatever_its_number_in_the_process(gpu):
    assert nvml_gpu(0) == nvml.Gpu(OURS)


@pytest.mark.parametrize("library", [torch.cuda, torch.accelerator], ids=["cuda", "accelerator"])
def test_the_meter_and_the_users_code_each_keep_their_own_peak(gpu, library):
    meter = CudaMeter(0)
    for size in (300 * MIB, 100 * MIB):
        CudaMeter(0).start_step()
        tensor_of(size)
        meter.release()
    assert (library.max_memory_allocated(), library.max_memory_reserved()) == (300 * MIB, 300 * MIB)
    library.reset_peak_memory_stats()
    tensor_of(50 * MIB)
    assert meter.peak().floor_bytes == 100 * MIB + CONTEXT_BYTES
    meter.start_step()
    assert library.max_memory_allocated() == 50 * MIB


def test_another_kind_of_device_is_refused_by_name():
    with pytest.raises(DsbatchError, match="on xpu devices"):
        make_meter(torch.device("xpu"))

"""The CUDA meter against a model of the caching allocator. tests/launched/ runs a monitor on that model."""

import math
import os
import random
from types import SimpleNamespace

import pytest
import torch

from dsbatch.device import cuda_meter, nvml
from dsbatch.device.cuda_meter import CudaMeter, nvml_gpu
from dsbatch.units import GIB, MIB
from tests.stand_ins import pynvml
from tests.stand_ins.gpu_memory import Gpu, OnGpu


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    monkeypatch.setenv("NVML_STATE", str(tmp_path / "nvml.json"))
    pynvml.write_state({"uuid": "GPU-other"}, {"uuid": "GPU-ours"})
    monkeypatch.setattr(nvml, "pynvml", pynvml)
    monkeypatch.setattr(nvml, "gpus", nvml.gpus.__wrapped__)
    monkeypatch.setattr(cuda_meter, "cuda", gpu := Gpu())
    return gpu


def training(gpu, lengths, near_bytes=9 * GIB):
    """Steps of a small Transformer layer at these lengths. Yields the meter and its peak for each."""
    torch.manual_seed(0)
    meter = CudaMeter(0)
    with OnGpu(gpu, scale=2000):
        model = torch.nn.TransformerEncoderLayer(32, 2, 128, batch_first=True)
        optimizer = torch.optim.Adam(model.parameters())
    for length in lengths:
        meter.start_step(near_bytes)
        with OnGpu(gpu, scale=2000):
            model(torch.ones(4, length, 32)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        yield meter, meter.peak()


def lognormal_lengths(count):
    draw = random.Random(0)
    return [min(300, math.ceil(draw.lognormvariate(math.log(60), 0.6))) for _ in range(count)]


def test_with_changing_shapes_the_peak_follows_the_tensors_and_not_the_cache(gpu):
    lengths = sorted(lognormal_lengths(40))
    peaks = []
    for _, peak in training(gpu, lengths):
        assert peak.floor_bytes == gpu.peaks[0]  # With no word from NVML, the context is a guess.
        peaks.append(peak)
    allocated, need = peaks[-1].floor_bytes, peaks[-1].total_bytes - gpu.context_bytes
    assert gpu.reserved > 2 * allocated
    assert allocated < need < 1.5 * allocated


def test_the_peak_is_enough_to_run_in(gpu, monkeypatch):
    lengths = lognormal_lengths(30)
    need = max(peak.total_bytes for _, peak in training(gpu, lengths))
    monkeypatch.setattr(cuda_meter, "cuda", small := Gpu(total_bytes=need))
    assert len(list(training(small, lengths))) == 30
    assert gpu.most_reserved + gpu.context_bytes > need


def test_an_evaluation_between_steps_leaves_the_peak_as_it_was(gpu):
    peaks = []
    for _, peak in training(gpu, [60, 60, 60, 90, 90]):
        peaks.append(peak.total_bytes)
        gpu.free(gpu.allocate(20 * GIB))
    undisturbed = Gpu()
    cuda_meter.cuda = undisturbed
    expected = [peak.total_bytes for _, peak in training(undisturbed, [60, 60, 60, 90, 90])]
    assert peaks == pytest.approx(expected, rel=0.1)


def test_steady_steps_keep_their_cache(gpu):
    flushes = [gpu.flushes for _ in training(gpu, [60] * 5)]
    assert flushes[0] == flushes[-1]


def test_work_after_every_step_does_not_cost_a_release_each_time(gpu):
    for _ in training(gpu, [60] * 20, near_bytes=70 * GIB):
        gpu.free(gpu.allocate(5 * GIB))
    assert gpu.flushes <= 2


def test_free_segments_that_cannot_be_released_count(gpu):
    meter = CudaMeter(0)
    gpu.reserved += 3 * GIB  # As the pool of a CUDA graph does.
    meter.release()
    assert meter.held_bytes() == 3 * GIB + gpu.context_bytes


@pytest.mark.parametrize("listed", [{}, {1: 30 * GIB}, None], ids=["unlisted", "listed", "nothing listed"])
def test_a_neighbour_that_was_there_first_is_not_taken_for_us_in_a_container(gpu, listed):
    gpu.allocate(GIB)
    gpu.others_bytes = 30 * GIB
    processes = {} if listed is None else {4_000_000: GIB + gpu.context_bytes, **listed}
    pynvml.write_state({"uuid": "GPU-ours", "processes": processes})
    held = CudaMeter(0).held()
    assert held == ((5 * GIB, 4 * GIB) if listed is None else (GIB + gpu.context_bytes, 0))


def test_a_limit_holds_only_inside_its_block_and_keeps_the_users_own(gpu):
    meter, gpu.fraction = CudaMeter(0), 0.5
    assert meter.reachable_bytes() == 40 * GIB + gpu.context_bytes
    gpu.free(gpu.allocate(6 * GIB))
    with meter.limit(10 * GIB):
        held = gpu.allocate(8 * GIB)  # It fits once the cached segment is given up.
        with pytest.raises(torch.OutOfMemoryError):
            gpu.allocate(2 * GIB - 500 * MIB)  # The context counts too.
    gpu.free(held)
    assert gpu.fraction == 0.5
    with meter.limit(70 * GIB):
        assert gpu.fraction == 0.5


@pytest.mark.parametrize("own_pid", [os.getpid(), 4_000_000], ids=["visible", "hidden by a container"])
def test_what_lies_outside_the_allocator_is_ours_and_another_process_is_not(gpu, own_pid):
    def poll(others):
        gpu.others_bytes = sum(others.values())
        processes = {own_pid: gpu.context_bytes + gpu.reserved, **others}
        pynvml.write_state({"uuid": "GPU-other"}, {"uuid": "GPU-ours", "processes": processes})
        return meter.reachable_bytes(), meter.held_bytes()

    meter, _ = CudaMeter(0), gpu.allocate(GIB)
    assert poll({}) == (80 * GIB, GIB + 600 * MIB)
    assert poll({1: 30 * GIB}) == (50 * GIB, GIB + 600 * MIB)
    gpu.context_bytes += 400 * MIB  # As when NCCL makes its buffers.
    assert poll({}) == (80 * GIB, GIB + 1000 * MIB)


def test_a_device_without_a_uuid_is_found_by_its_index(gpu):
    assert nvml_gpu(0) == nvml.Gpu(1)
    gpu.get_device_properties = lambda _: SimpleNamespace()  # As in PyTorch 2.4.
    gpu._get_nvml_device_index = lambda device: device + 1
    assert (nvml_gpu(0), nvml_gpu(1)) == (nvml.Gpu(1), None)

"""The emulated GPU refuses what a real one does. The rules and the messages are PyTorch's."""

import copy
import io
import threading

import pytest
import torch
from torch import nn

from dsbatch.units import GIB, MIB


def on_gpu(*shape):
    return torch.ones(shape, device="cuda")


REFUSED = {
    "mixed devices": (lambda: on_gpu(2) + torch.ones(2), "same device"),
    "two GPUs": (lambda: on_gpu(2) + on_gpu(2).to(1), "cuda:1 and cuda:0"),
    "weights on the host": (lambda: nn.Linear(2, 2)(on_gpu(1, 2)), "same device"),
    "a scalar in stack": (lambda: torch.stack([on_gpu(), torch.ones(())]), "same device"),
    "writing to a scalar": (lambda: torch.ones(()).add_(on_gpu()), "same device"),
    "indexing the host": (lambda: torch.ones(2)[on_gpu(1).long()], "same device"),
    "numpy": (lambda: on_gpu(2).numpy(), "Use Tensor.cpu"),
    "the CPU's generator": (lambda: on_gpu(2).normal_(generator=torch.Generator()), "for generator"),
    "a random state": (lambda: torch.set_rng_state(torch.get_rng_state().cuda()), "ByteTensor"),
    "pinning": (lambda: on_gpu(2).pin_memory(), "cannot pin"),
    "a third GPU": (lambda: torch.ones(1, device="cuda:2"), "invalid device ordinal"),
    "too much memory": (lambda: torch.empty(20 * GIB, device="cuda"), "CUDA out of memory"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_refuses(gpu, name):
    work, words = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=words):
        work()


def test_a_training_step_has_the_values_of_the_cpu(gpu):
    torch.manual_seed(0)
    on_host = nn.Sequential(nn.Conv1d(2, 3, 2), nn.BatchNorm1d(3), nn.Flatten(), nn.Linear(9, 2))
    on_device = copy.deepcopy(on_host).cuda()
    inputs = torch.randn(5, 2, 4, requires_grad=True)
    for model, device in ((on_host, "cpu"), (on_device, "cuda")):
        (model(inputs.to(device))[torch.arange(3)] * torch.tensor(2.0)).square().sum().backward()
    assert inputs.grad.is_cpu
    for expected, found in zip(on_host.parameters(), on_device.parameters(), strict=True):
        assert found.grad.device == torch.device("cuda", 0)
        assert torch.equal(found.grad.cpu(), expected.grad)


def test_a_tensor_keeps_its_gpu_when_it_is_copied_saved_or_seen_from_a_thread(gpu):
    tensor = on_gpu(2).to(1)
    torch.save(tensor, saved := io.BytesIO())
    found = [copy.deepcopy(tensor), torch.load(io.BytesIO(saved.getvalue())), tensor.new_tensor([1])]
    thread = threading.Thread(target=lambda: found.append(tensor * 2))
    thread.start()
    thread.join()
    assert [str(made.device) for made in found] == ["cuda:1"] * 4
    assert torch.load(io.BytesIO(saved.getvalue()), map_location="cpu").is_cpu


def test_memory_is_counted_until_the_last_view_dies(gpu):
    view = on_gpu(5 * MIB)[:1]
    assert torch.cuda.memory_allocated() == 20 * MIB
    assert torch.cuda.mem_get_info() == (80 * GIB - 620 * MIB, 80 * GIB)
    del view
    assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (0, 20 * MIB)


def test_a_non_blocking_copy_has_its_values_only_after_a_wait(gpu):
    on_host = on_gpu(1).to("cpu", non_blocking=True)
    assert on_host.isnan().all()
    torch.cuda.synchronize()
    assert on_host.tolist() == [1]


def test_the_gpu_draws_its_own_random_numbers(gpu):
    host_state, gpu_state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(4, device="cuda") for _ in range(2))
    torch.cuda.set_rng_state(gpu_state)
    assert torch.equal(torch.rand(4, device="cuda"), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), host_state)


def test_cudas_autocast_acts_on_the_gpu_alone(gpu):
    with torch.autocast("cuda", torch.bfloat16):
        assert (on_gpu(2, 2) @ on_gpu(2, 2)).dtype == torch.bfloat16
        assert (torch.ones(2, 2) @ torch.ones(2, 2)).dtype == torch.float32

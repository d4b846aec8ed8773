import io
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import profile

from dsbatch.data.randomness import random_state, set_random_state, storable
from dsbatch.monitor.snapshot import Snapshot


def draws():
    return torch.rand(()).item(), random.random(), np.random.normal(), np.random.normal(), np.random.normal()


def test_the_random_state_comes_back_whatever_was_drawn_before():
    snapshot = Snapshot(nn.Identity(), torch.device("cpu"))
    for before in (list, list, np.random.normal, np.random.normal, np.random.rand, lambda: np.random.seed(3)):
        before()
        snapshot.take()
        first = draws()
        snapshot.restore()
        assert draws() == first
        snapshot.restore()


def test_a_pending_normal_value_comes_back_though_the_generators_words_are_as_before():
    snapshot = Snapshot(nn.Identity(), torch.device("cpu"))
    for count in (2, 1):
        np.random.seed(0)
        np.random.normal(size=count)
        snapshot.take()
    first = draws()
    snapshot.restore()
    assert draws() == first


def test_numpys_state_comes_back_from_either_form_that_a_checkpoint_has():
    np.random.normal()
    name, key, *rest = np.random.get_state()
    as_dict = storable(random_state())
    as_tuple = as_dict | {"numpy": (name, torch.from_numpy(key.astype(np.int64)), *rest)}
    first = draws()
    for state in (as_dict, as_tuple):
        torch.save(state, file := io.BytesIO())
        file.seek(0)
        set_random_state(torch.load(file, weights_only=True))
        assert draws() == first


def test_buffers_of_any_form_come_back_however_a_step_changed_them():
    model = nn.Sequential(nn.BatchNorm1d(3), holder := nn.Module(), torch.jit.script(nn.BatchNorm1d(3)))
    forms = {
        "flags": torch.tensor([True, False, True]),
        "narrow": torch.ones(3, dtype=torch.bfloat16),
        "transposed": torch.arange(6.0).view(2, 3).T,
        "broadcast": torch.arange(3).expand(2, 3),
        "replaced": torch.ones(2),
        "swapped": torch.ones(2),
        "resized": torch.ones(0),
        "unset": None,
    }
    for name, buffer in forms.items():
        holder.register_buffer(name, buffer)

    def step(size):
        model[2](model[0](torch.randn(4, 3)))
        holder.flags.logical_not_(), holder.transposed.add_(1), holder.narrow.add_(1)
        holder.replaced, holder.unset = torch.zeros(size), torch.zeros(size)
        holder.swapped.data = torch.zeros(size)
        holder.resized.resize_(size).fill_(size)

    snapshot = Snapshot(model, torch.device("cpu"))
    for size in (5, 6, 7):
        expected = {name: buffer.clone() for name, buffer in model.named_buffers()}
        snapshot.take()
        for _ in range(2):
            step(size)
            snapshot.restore()
            torch.testing.assert_close(dict(model.named_buffers()), expected, rtol=0, atol=0)
        step(size)


def test_a_large_constant_is_not_copied():
    model = nn.Module()
    model.register_buffer("qweight", torch.zeros(2**22, dtype=torch.int32))
    model.register_buffer("table", torch.zeros(2**20))
    snapshot, copied_bytes = Snapshot(model, "cpu"), []
    for _ in range(3):
        with profile(profile_memory=True) as profiler:
            snapshot.take()
        copied_bytes.append(sum(max(0, event.self_cpu_memory_usage) for event in profiler.events()))
        snapshot.restore()
    assert copied_bytes[0] < model.table.nbytes + 2**16
    assert max(copied_bytes[1:]) < 2**16


@pytest.mark.parametrize("first_write", [0, 5])
@pytest.mark.parametrize("write", [lambda queue: queue.add_(1), lambda queue: queue.data.add_(1)])
def test_a_large_buffer_that_steps_write_comes_back(write, first_write):
    model = nn.Module()
    model.register_buffer("queue", torch.rand(2**18))
    snapshot = Snapshot(model, "cpu")
    for step in range(10):
        snapshot.take()
        before = model.queue.clone()
        if step >= first_write:
            write(model.queue)
        if step in (0, 9):
            snapshot.restore()
            assert torch.equal(model.queue, before)


@pytest.mark.parametrize("kind", [np.random.PCG64, np.random.Philox])
def test_numpys_other_generators_come_back(kind):
    usual = np.random.get_bit_generator()
    np.random.set_bit_generator(kind(0))
    try:
        snapshot = Snapshot(nn.Module(), "cpu")
        snapshot.take()
        drawn = np.random.rand(3)
        snapshot.restore()
        assert (np.random.rand(3) == drawn).all()
    finally:
        np.random.set_bit_generator(usual)

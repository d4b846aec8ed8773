import random

import numpy as np
import torch
from torch import nn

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

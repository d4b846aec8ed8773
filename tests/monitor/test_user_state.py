from collections import defaultdict

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from dsbatch.models.own_state import OwnState
from dsbatch.monitor.user_state import UserState

CALLS = 0


class Meter:
    def __init__(self):
        self.total = np.zeros(2)


class Prefetching(Dataset):
    def __init__(self):
        self.buffer = []


class Counting(nn.Module):
    instances_calls = 0

    def __init__(self):
        super().__init__()
        self.scale, self.by_name, self.meter, self.data = None, defaultdict(list), Meter(), Prefetching()
        self.register_buffer("tokens", torch.zeros(()))
        self.register_buffer("mean", torch.zeros(2))

    def forward(self, values):
        self.scale = self.scale or values.max()
        self.tokens += len(values)
        self.by_name["sizes"].append(len(values))
        self.meter.total += 1
        type(self).instances_calls += 1
        self.count_globally()

    def count_globally(self):
        global CALLS
        CALLS += 1


def test_counters_of_every_kind_are_restored_and_a_datasets_buffer_is_left_alone():
    model, seen, hooked = Counting(), [], 0

    def hook(*_):
        nonlocal hooked
        hooked += 1
        seen.append(None)

    model.register_forward_hook(hook)
    state = UserState(model)
    assert not state.has_changed()
    model(torch.ones(3))
    model.data.buffer.append("a sample that a thread has loaded")
    assert state.has_changed()
    state.restore()
    assert (model.scale, model.tokens, model.by_name, model.meter.total.sum()) == (None, 0, {}, 0)
    assert (Counting.instances_calls, CALLS, hooked, seen) == (0, 0, 0, [])
    assert len(model.data.buffer) == 1 and not state.has_changed()


def test_a_running_mean_is_told_from_a_counter():
    model = Counting()
    state = OwnState(model, [model])
    assert not state.has_been_initialised()
    model.tokens += 3
    assert state.has_been_initialised() and state.running_statistic() is None
    model.mean.data.lerp_(torch.ones(2), 0.1)
    assert state.running_statistic() == "Counting.mean"

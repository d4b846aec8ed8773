"""Checkpointing that is turned on in a model of any shape saves memory, and changes no result."""

import copy
from contextlib import ExitStack

import numpy as np
import pytest
import torch
import torchvision
from torch import nn

from dsbatch.device.saved_tensors import SavedStorages
from dsbatch.models.checkpointing import turn_on_checkpointing
from dsbatch.models.recomputation import recomputed


def flat():
    layers = [
        each for _ in range(8) for each in (nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(True))
    ]
    return nn.Sequential(*layers[:-1], nn.Dropout(), nn.Flatten())


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(flat()[:6] for _ in range(5))

    def forward(self, value):
        for block in self.blocks:
            value = value + block(value)
        return value


class Awkward(nn.Module):
    """It changes its input, draws from numpy, and reads a buffer that its forward pass updates."""

    def __init__(self):
        super().__init__()
        self.inner = flat()[:6]
        self.last = nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 1))

    def forward(self, value):
        value *= 2
        return self.last(self.inner[:3](value + 1)) * np.random.rand() + self.inner[3:](value + 1)


class InPlace(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Awkward() for _ in range(50))

    def forward(self, value):
        value = value.clone()
        for block in self.blocks[:3]:
            value += block(value)
        return value


def dense():
    return torchvision.models.DenseNet(4, (6, 6), 8, num_classes=3)


@pytest.mark.parametrize("make", [torchvision.models.resnet18, flat, Listed, InPlace, dense])
def test_gradients_and_running_statistics_stay_and_less_is_saved(make):
    torch.manual_seed(0)
    plain, images = make(), torch.randn(4, 3, 32, 32)
    recomputing = copy.deepcopy(plain)

    def run(model):
        torch.manual_seed(1)
        np.random.seed(1)
        loss = model(images).square().mean()
        saved_bytes = sum(storage.nbytes() for storage in SavedStorages(model).new_in([loss]))
        loss.backward()
        return saved_bytes, [each.grad for each in model.parameters()], list(model.buffers())

    with ExitStack() as undo:
        blocks = turn_on_checkpointing(recomputing, undo)
        (fewer_bytes, *found), (saved_bytes, *expected) = run(recomputing), run(plain)
        torch.testing.assert_close(found, expected)
        for block in blocks:
            block.release(undo)
        (released_bytes, *found), (_, *expected) = run(recomputing), run(plain)
        torch.testing.assert_close(found, expected)
    assert released_bytes == saved_bytes
    assert 0 < fewer_bytes < (1 if make is dense else 0.7) * saved_bytes  # DenseNet's layers take a list.
    assert not any("forward" in vars(module) for module in recomputing.modules())


def test_a_model_with_no_blocks_says_so():
    assert not turn_on_checkpointing(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)), ExitStack())


def test_a_recomputed_block_sees_its_attributes_as_they_were_and_leaves_them_alone():
    class Logging(nn.Linear):
        def forward(self, value):
            self.log.append(1)
            return (len(self.log) * super().forward(value)).tanh()

    def gradient(is_recomputed):
        torch.manual_seed(0)
        block, log = Logging(2, 2), []
        block.log = log
        value = torch.ones(1, 2)
        (recomputed(block, block, value) if is_recomputed else block(value)).sum().backward()
        assert block.log is log and log == [1]
        return block.weight.grad

    assert torch.equal(gradient(True), gradient(False))

"""Models and datasets that jobs in the tests name as factories."""

import os
import signal
import time

import torch
from torch import nn
from torch.utils.data import TensorDataset


def small(num_classes=10):
    return nn.Sequential(
        nn.Conv2d(3, 4, 3),
        nn.ReLU(inplace=True),
        nn.Flatten(),
        nn.Linear(4 * 6 * 6, 32),
        nn.Tanh(),
        nn.Linear(32, 32),
        nn.ReLU(),
        nn.Linear(32, num_classes),
    )


def normalised(num_classes=10):
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(192, 16),
        nn.BatchNorm1d(16),
        nn.Linear(16, 16),
        nn.BatchNorm1d(16),
        nn.Linear(16, 10),
    )


class Greedy(nn.Module):
    """Holds 2 MiB a sample for the backward pass. Each call waits, so fewer and larger ones are faster."""

    def forward(self, value):
        if len(value) == 32 and os.environ.get("TOY_DIES_AT_32"):
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.2)
        wide = value[:, :1].expand(-1, 2**19).tanh()
        return value + wide[:, :1]


def greedy():
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), Greedy(), nn.Linear(16, 10))


def _digits(count):
    generator = torch.Generator().manual_seed(count)
    images = torch.randn(count + 51, 3, 8, 8, generator=generator)
    labels = images.flatten(1)[:, :10].argmax(1)
    return TensorDataset(images[:count], labels[:count]), TensorDataset(images[count:], labels[count:])


def of_97():
    return _digits(97)


def of_109():
    return _digits(109)


def of_2048():
    return _digits(2048)

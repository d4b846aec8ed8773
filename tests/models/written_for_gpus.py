"""Models and losses that name the GPU, or ask where their input is, as people write them."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

DEVICE = "cuda"
SCALES = torch.linspace(1, 2, 6)
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


def data():
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(32, 6, generator=generator)
    return TensorDataset(inputs, torch.randint(3, (32,), generator=generator)), None


def data_on_the_gpu():
    return TensorDataset(*(tensor.to(DEVICE) for tensor in data()[0].tensors)), None


class Plain(nn.Module):
    def __init__(self, device=None):
        super().__init__()
        self.first, self.second, self.third = (nn.Linear(6, size, device=device) for size in (6, 6, 3))

    def forward(self, value):
        return self.third(self.second(self.middle(self.first(value))).tanh())

    def middle(self, value):
        return value


def moved():
    return Plain().to(DEVICE)


def made_on_the_gpu():
    return Plain(DEVICE)


class GlobalDevice(Plain):
    def middle(self, value):
        return value + torch.arange(6, device=DEVICE) / 6


class AsksIsCuda(Plain):
    """The two branches differ, so that recording the wrong one gives a wrong result and no error."""

    def middle(self, value):
        return value * SCALES.cuda() if value.is_cuda else value


class AsksDeviceType(Plain):
    def middle(self, value):
        scales = torch.linspace(1, 2, 6, device=value.device.type)
        return value * scales if value.device.type == "cuda" else value


class AsksType(Plain):
    def middle(self, value):
        return value * torch.linspace(1, 2, 6).type(value.type())


class AsksIndex(Plain):
    def middle(self, value):
        return value * SCALES.to(value.get_device()) + torch.ones(6, device=value.get_device())


class ComputesOnTheHost(Plain):
    def forward(self, value):
        scales = SCALES * torch.ones(6, device=torch.device("cpu"))
        hidden = self.second(self.first(value).tanh())
        return self.third(hidden * (scales + torch.ones(6)).to(hidden.device))


class Caching(nn.Linear):
    positions = None

    def forward(self, value):
        if self.positions is None:
            self.positions = torch.arange(6, device=value.device)
        return super().forward(value) + self.positions / 6


def caching():
    model = Plain()
    model.second = Caching(6, 6)
    return model


class CachingPair(nn.Linear):
    pair = None

    def forward(self, value):
        if self.pair is None:
            self.pair = torch.arange(6, device=value.device).cos(), torch.arange(6)
        return super().forward(value) * self.pair[0] + (self.pair[1] + torch.ones(6)).to(value)


def caching_a_pair():
    model = Plain()
    model.second = CachingPair(6, 6)
    return model


class MovesIfNeeded(Plain):
    def middle(self, value):
        scales = torch.linspace(1, 2, 6)
        return value * (scales if scales.device == value.device else scales.to(value.device))


class MovesItsAttribute(Plain):
    def __init__(self):
        super().__init__()
        self.scales = torch.linspace(1, 2, 6)

    def _apply(self, function, recurse=True):
        self.scales = function(self.scales)
        return super()._apply(function, recurse)

    def middle(self, value):
        return value * self.scales


class Hooking(Plain):
    def middle(self, value):
        if self.training:
            value.register_hook(lambda gradient: gradient / 2)
        return value


class Forgetful(Plain):
    def middle(self, value):
        return value * SCALES


class TrainsOnly(Plain):
    def middle(self, value):
        assert self.training
        return value


weighted_on_the_host = nn.CrossEntropyLoss(weight=CLASS_WEIGHTS)


class WeightedOnTheGpu(nn.CrossEntropyLoss):
    def __init__(self):
        super().__init__(weight=CLASS_WEIGHTS.to(DEVICE))


def weighted_function(output, target):
    return functional.cross_entropy(output, target, CLASS_WEIGHTS.to(DEVICE))


def forgetful_function(output, target):
    return functional.cross_entropy(output, target, CLASS_WEIGHTS)

"""The model and data of the stored files. Changing them would change what those files mean."""

import torch
from torch import nn
from torch.utils.data import TensorDataset


def model():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 3))


def data():
    inputs = torch.arange(160.0).view(40, 4).sin()
    return TensorDataset(inputs, inputs[:, :3].argmax(1)), None

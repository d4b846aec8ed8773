"""A user's language model, with samples of many lengths, and the plain PyTorch run that is its truth."""

import pytest
import torch
from torch import nn

from dsbatch.data.sampling import epoch_order
from tests.launched.reference import largest_difference

SAMPLES, CLIPPING, SGD = 69, 0.3, {"lr": 0.3, "momentum": 0.9}
UNEVEN_STREAMS = range(43), range(43, 62)


def sentences():
    """Every ninth has no target at all."""
    generator = torch.Generator().manual_seed(0)
    lengths = (2 + 7 * index % 23 if index % 9 else 1 for index in range(SAMPLES))
    return [torch.randint(1, 20, (length,), generator=generator) for length in lengths]


def collate(samples):
    tokens = nn.functional.pad(nn.utils.rnn.pad_sequence(samples, batch_first=True), (0, 1))
    return tokens[:, :-1].contiguous(), tokens[:, 1:].contiguous()


def count(batch):
    return (batch[1] != 0).sum()


def loss(logits, targets):
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none")
    return (losses * (targets != 0)).sum() / (targets != 0).sum()


class Loss(nn.Module):
    def forward(self, logits, targets):
        return loss(logits, targets)


def layers():
    torch.manual_seed(0)
    return [nn.Embedding(20, 9), nn.Linear(9, 15), nn.Tanh(), nn.Linear(15, 15), nn.Tanh(), nn.Linear(15, 20)]


def schedule(optimizer):
    return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def train_plainly(steps, power=None, order=None):
    """Take the steps that the records describe. With a `power`, the rate is that of elastic mode from 16.

    `order` has the indices of all steps' samples, if they are not shuffled in the usual way.
    """
    model, data = nn.Sequential(*layers()), sentences()
    optimizer = torch.optim.SGD(model.parameters(), **SGD)
    shuffled = [index for epoch in range(len(steps)) for index in epoch_order(SAMPLES, 0, epoch)]
    losses, rates, seen = [], [], 0
    for number, step in enumerate(steps):
        size = step["samples"] if order else min(step["global_batch"], SAMPLES - seen % SAMPLES)
        inputs, targets = collate([data[index] for index in (order or shuffled)[seen : seen + size]])
        factor = 0.9**number if power is None else 0.9 ** (seen // 16) * (step["global_batch"] / 16) ** power
        optimizer.param_groups[0]["lr"], seen = SGD["lr"] * factor, seen + size
        mean = loss(model(inputs), targets)
        mean.backward()
        nn.utils.clip_grad_norm_(model.parameters(), CLIPPING)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(mean.item())
        rates.append(SGD["lr"] * factor)
    return model.state_dict(), losses, rates


def assert_plain(result, power=None, order=None):
    weights, losses, rates = train_plainly(result["steps"], power, order)
    assert largest_difference(result["weights"], weights) < 1e-5
    assert [step["loss"] for step in result["steps"]] == pytest.approx(losses, abs=1e-5)
    assert [step["lr"] for step in result["steps"]] == pytest.approx(rates)

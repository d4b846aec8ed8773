from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from dsbatch.verify.grouping import cause_in_loss, cause_in_model, mixing_module

RANDOM = torch.Generator().manual_seed(0)
OUTPUTS = list(torch.randn(2, 4, 4, generator=RANDOM))
TARGETS = [torch.tensor([0, 0, 0, 1]), torch.tensor([2, 3, 3, 3])]
MASKED = [torch.tensor([-100, -100, -100, 1]), TARGETS[1]]


def in_batch_negatives(output, _):
    return cross_entropy(output @ output.T, torch.arange(len(output)))


@pytest.mark.parametrize(
    ("loss", "targets", "factors", "words"),
    [
        (cross_entropy, TARGETS, [0.5, 0.5], None),
        (cross_entropy, MASKED, [0.2, 0.8], None),
        (cross_entropy, [torch.full((4,), -100), TARGETS[1]], [0, 1], None),
        (cross_entropy, MASKED, [0.5, 0.5], "-100"),
        (partial(cross_entropy, reduction="sum"), TARGETS, [0.5, 0.5], "a sum"),
        (partial(cross_entropy, weight=torch.arange(1.0, 5)), TARGETS, [0.5, 0.5], "weights its terms"),
        (in_batch_negatives, TARGETS, [0.5, 0.5], "in-batch negatives"),
    ],
)
def test_a_loss_that_depends_on_the_grouping_is_told_from_one_that_does_not(loss, targets, factors, words):
    cause = cause_in_loss(loss, OUTPUTS, targets, factors)
    assert words in cause if words else cause is None


class Centred(nn.Module):
    def forward(self, value):
        return value - value.mean(0)


def test_the_module_that_mixes_samples_is_named():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), Centred(), nn.Linear(4, 4))
    assert mixing_module(model[:2], OUTPUTS, 1e-4) is None
    assert cause_in_model(mixing_module(model, OUTPUTS, 1e-4)).startswith("The Centred module 2 mixes")

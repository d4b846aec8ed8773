import numpy as np
import pytest
import torch
from torch.nn import functional

from dsbatch.policy.loss_kinds import LossKind, Traits, kind_that_fits, squared_errors, telling_pairs

LOSSES = {
    LossKind.SUM: lambda logits, labels: functional.cross_entropy(logits, labels, reduction="sum") / 100,
    LossKind.SAMPLE_MEAN: lambda *both: functional.cross_entropy(*both, reduction="none").sum(1).mean(),
    LossKind.TOKEN_MEAN: functional.cross_entropy,
    LossKind.SHIFTED_TOKEN_MEAN: lambda logits, labels: functional.cross_entropy(
        logits[..., :-1], labels[:, 1:]
    ),
    None: lambda logits, labels: functional.cross_entropy(logits, labels, weight=torch.arange(1.0, 6)),
}


@pytest.mark.parametrize("kind", LOSSES)
@pytest.mark.parametrize("starting_with_a_target", [range(8), [1], [7]])
def test_a_loss_is_told_from_its_values(kind, starting_with_a_target):
    random, lengths = torch.Generator().manual_seed(0), range(4, 28, 3)
    logits, labels = 3 * torch.randn(8, 5, 30, generator=random), torch.randint(5, (8, 30), generator=random)
    samples = []
    for number, length in enumerate(lengths):
        first = int(number not in starting_with_a_target)
        labels[number, length:] = labels[number, :first] = -100
        samples.append(Traits(length, length - first, length - 1, 0))
    pairs = telling_pairs(samples, range(8))
    values = [
        [float(LOSSES[kind](logits[rows], labels[rows])) for rows in ([a], [b], [a, b])] for a, b in pairs
    ]
    errors = squared_errors([(samples[a], samples[b]) for a, b in pairs], np.array(values))
    assert kind_that_fits(errors, 2e-5, 0) is kind


def test_samples_with_no_target_tell_nothing():
    assert telling_pairs([Traits(5, 0, 0, 0), Traits(6, 3, 3, 0)], [0, 1]) == []

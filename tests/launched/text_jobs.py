"""A user's model, datasets and functions for jobs on text of uneven length."""

import torch
from torch import nn

from tests.launched import words


def model(num_classes=None):
    return nn.Sequential(*words.layers())


class Masked(nn.Module):
    def __init__(self, num_classes=None):
        super().__init__()
        self.layers = model()

    def forward(self, input_ids, attention_mask):
        return self.layers(input_ids) * attention_mask[..., None]


class Baked(Masked):
    """Its trace fixes the length, which passes through `len`."""

    def forward(self, input_ids):
        return self.layers(input_ids) + torch.zeros(len(input_ids[0]), 1)


def pairs():
    return [(each[:-1], each[1:]) for each in words.sentences()], None


def dicts():
    data = [{"input_ids": inputs, "labels": targets} for inputs, targets in pairs()[0]]
    return data, data[:10]


def even_dicts():
    return [{"input_ids": each[:2], "label": each[2:4]} for each in words.sentences() if len(each) > 3], None


def pad_pairs(samples):
    inputs, targets = zip(*samples, strict=True)
    padded = [nn.utils.rnn.pad_sequence(each, True, value) for each, value in ((inputs, 0), (targets, -100))]
    return [
        nn.functional.pad(each, (0, 1), value=value) for each, value in zip(padded, (0, -100), strict=True)
    ]


def pad_dicts(samples):
    inputs, targets = pad_pairs([(each["input_ids"], each["labels"]) for each in samples])
    return {"input_ids": inputs, "labels": targets}


def pad_and_mask(samples):
    return (batch := pad_dicts(samples)) | {"attention_mask": batch["input_ids"] != 0}


def length(sample):
    return len(sample["input_ids"] if isinstance(sample, dict) else sample[0]) + 1


def count_labels(batch):
    return (batch["labels"] != -100).sum()


def loss(logits, targets):
    return nn.functional.cross_entropy(logits.transpose(1, 2), targets)


class Hungry(Masked):
    """A token takes 1 MiB. The classes are in dimension 1, so that the job scores them."""

    def forward(self, input_ids, attention_mask):
        torch.empty(input_ids.numel() * 2**20, dtype=torch.uint8, device=input_ids.device)
        return super().forward(input_ids, attention_mask).transpose(1, 2)


def with_long_tests():
    """On a GPU of 1 GiB, `Hungry` has room for only one of the longest test samples."""
    data, _ = dicts()
    longest = max(data, key=length)
    return data, [*data[:9], *[{name: tensor.repeat(24) for name, tensor in longest.items()}] * 4]

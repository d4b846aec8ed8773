"""Datasets and losses that go wrong in the middle of a job."""

import os
import resource
import signal
import time
from itertools import count

import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.launched import toys


class Faulty:
    """On rank 1, the 100th sample that a process reads has a `fault`."""

    def __init__(self, fault):
        self._samples, self._fault, self._reads = toys.of_109()[0], fault, count()

    def __len__(self):
        return len(self._samples)

    def __getitem__(self, index):
        image, target = self._samples[index]
        if next(self._reads) == 100 and os.environ["RANK"] == "1":
            target = self._fault() or target
        return image, target


def lose_the_connection():
    raise ConnectionResetError(104, "Connection reset by peer")


def stall():
    time.sleep(5)


def resetting():
    return Faulty(lose_the_connection), None


def killing():
    return Faulty(lambda: os.kill(os.getpid(), signal.SIGKILL)), None


def stalling():
    return Faulty(stall), None


def rarely_masked():
    return Faulty(lambda: torch.tensor(-100)), None


def _from_step_5(spoil):
    """A loss for micro-batches of 16, of which each of two ranks has one in a step."""
    calls = count(-1)  # The dry run calls it once.

    def loss(output, target):
        value = nn.functional.cross_entropy(output, target)
        return spoil(value, call) if (call := next(calls)) >= 5 else value

    return loss


def _fill_the_disk(loss, _):
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
    return loss


nan_gradient = _from_step_5(lambda loss, _: loss * torch.nan)
nan_loss_alone = _from_step_5(lambda loss, _: loss + torch.nan)
nan_gradient_alone = _from_step_5(lambda loss, _: loss + (0 * loss).sqrt())
nan_once = _from_step_5(lambda loss, call: loss + torch.nan if call == 5 else loss)
full_disk = _from_step_5(_fill_the_disk)


def tiny_model():
    return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 20))


def prompts():
    """The labels of each prompt are -100. Some samples are all prompt."""
    tokens = torch.randint(20, (48, 12), generator=torch.Generator().manual_seed(0))
    is_prompt = torch.arange(12) < (torch.arange(48) * 5 % 13)[:, None]
    data = TensorDataset(tokens, tokens.masked_fill(is_prompt, -100))
    return data, data


def token_loss(logits, targets):
    return nn.functional.cross_entropy(logits.transpose(1, 2), targets)


def odd_loss(logits, targets):
    return token_loss(logits, targets.masked_fill(targets % 2 == 0, -100))


def summed_loss(logits, targets):
    return nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none").sum() / 100


def count_odd(batch):
    return (batch[1] % 2).sum()

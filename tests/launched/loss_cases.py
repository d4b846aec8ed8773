"""Jobs for `attach` with no `weight_fn`. From the second step on, a third of the targets are -100."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

GLOBAL_BATCH, MICRO_BATCH, STEPS, LEARNING_RATE = 16, 4, 4, 0.2
CLASS_WEIGHTS = torch.linspace(0.5, 5, 20)


class Expert(nn.Module):
    """It runs only if the batch has the token 19."""

    def __init__(self):
        super().__init__()
        self.embedding, self.expert = nn.Embedding(20, 9), nn.Linear(9, 9)

    def forward(self, tokens):
        states, is_own = self.embedding(tokens), tokens[..., None] == 19
        return states + self.expert(states) * is_own if is_own.any() else states


class Opaque(torch.autograd.Function):
    """A fused loss, whose graph shows nothing."""

    @staticmethod
    def forward(context, logits, targets):
        with torch.enable_grad():
            loss = masked(logits := logits.detach().requires_grad_(), targets)
        context.save_for_backward(*torch.autograd.grad(loss, logits))
        return loss.detach()

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0], None


def pad(samples):
    inputs, targets, *_ = zip(*samples, strict=True)
    return pad_sequence(inputs, True), pad_sequence(targets, True, -100)


def four_only(samples):
    assert len(samples) == MICRO_BATCH
    return pad(samples)


def masked(logits, targets, **options):
    return functional.cross_entropy(logits.transpose(1, 2), targets, **options)


def by_hand(logits, targets):
    losses = masked(logits, targets, reduction="none")
    return (losses * (targets != -100)).sum() / (targets != -100).sum().clamp(min=1)


def first_token(logits, targets):
    return masked(logits[:, :1], targets[:, :1].clamp(min=0), reduction="none")[:, 0]


def negatives(logits, _):
    return functional.cross_entropy(
        logits[:, 0] @ logits[:, 1].T / 20, torch.arange(len(logits)).to(logits.device)
    )


def mixup(logits, targets):
    others = torch.arange(len(logits)).roll(1).to(logits.device)
    return first_token(0.7 * logits + 0.3 * logits[others], targets).mean()


def normalised_by_the_batch(logits, targets):
    losses = first_token(logits, targets)
    return (losses * losses.detach().softmax(0)).sum()


@dataclass(frozen=True)
class Case:
    loss: Callable
    engine: str = "zero 0"
    options: dict = field(default_factory=dict)
    resizes: dict = field(default_factory=lambda: {0: 8, 1: 1, 3: 2})
    stays: str = ""
    """Words of the reason, if the config's micro-batch must stay in the end."""
    has_expert: bool = False
    collate: Callable = pad
    is_picklable: bool = True

    def layers(self):
        torch.manual_seed(0)
        return [
            Expert() if self.has_expert else nn.Embedding(20, 9),
            nn.Linear(9, 15),
            nn.Tanh(),
            nn.Linear(15, 20),
        ]

    def data(self):
        """From the third step on, each of the config's micro-batches has one sample for the expert."""
        draw, samples = torch.Generator().manual_seed(0), []
        for index in range(STEPS * GLOBAL_BATCH):
            is_late = index >= GLOBAL_BATCH
            tokens, targets = torch.randint(1, 19, (2, 3 + is_late * (7 * index % 11)), generator=draw)
            if index >= 2 * GLOBAL_BATCH and index % 4 == 0:
                tokens, targets = torch.full((30,), 19), torch.full((30,), 3)
            is_hidden = (torch.rand(len(tokens), generator=draw) < 1 / 3) | (index % 16 == 5)
            extra = (each for each in ()) if is_late and not self.is_picklable else None
            samples.append((tokens, targets.masked_fill(is_hidden & is_late, -100), extra))
        return samples


def class_weights(logits, targets):
    return masked(logits, targets, weight=CLASS_WEIGHTS.to(logits.device))


def summed(logits, targets):
    return masked(logits, targets, reduction="sum") / 50


def two_means(logits, targets):
    return class_weights(logits, targets) + 0.5 * first_token(logits, targets).square().mean()


def weights_by_sample(logits, targets):
    weights = 1.0 + targets[:, 0].clamp(min=0)
    return (first_token(logits, targets) * weights).sum() / weights.sum()


def small_batches_only(logits, targets):
    """A probe of a lone sample takes it twice, and must not end a job in which that does not fit."""
    if len(logits) == 2 and torch.equal(logits[0], logits[1]):
        raise torch.OutOfMemoryError("out of memory")
    return first_token(logits, targets).square().mean()


BY_LENGTH = {"length_fn": lambda sample: len(sample[0])}
CASES = {
    "masked": Case(masked),
    "masked pipeline": Case(masked, "pipeline"),
    "masked by length": Case(masked, "zero 3", BY_LENGTH),
    "masked in the loss": Case(lambda z, y: masked(z, y.masked_fill(y % 2 == 0, -100)), "zero 1"),
    "class weights": Case(class_weights, "zero 2"),
    "class weights by length": Case(class_weights, "pipeline at zero 1", BY_LENGTH),
    "label smoothing": Case(lambda z, y: masked(z, y, label_smoothing=0.1)),
    "plain sum": Case(lambda z, y: masked(z[:, :1], y[:, :1], reduction="sum")),
    "scaled sum": Case(summed, "zero 3"),
    "sum of squares": Case(lambda z, y: (0.01 * first_token(z, y).square()).sum(), "pipeline"),
    "sum over samples": Case(lambda z, y: first_token(z, y).square().sum() / len(z)),
    "by hand": Case(by_hand, "zero 2"),
    "two means": Case(two_means),
    "weights by sample": Case(weights_by_sample),
    "NaN made 0": Case(lambda z, y: masked(z, y).nan_to_num()),
    "mean error": Case(lambda z, y: (z[:, 0, 0] - y[:, 0] / 100).abs().mean(), "pipeline"),
    "a probe runs out of memory": Case(small_batches_only, resizes={0: 1, 3: 4}),
    "opaque": Case(Opaque.apply),
    "declared": Case(by_hand, options={"loss_kind": "token_mean"}),
    "unpicklable": Case(masked, options=BY_LENGTH, is_picklable=False),
    "expert at ZeRO 0": Case(masked, options=BY_LENGTH, has_expert=True),
    **{
        f"expert at {engine}": Case(masked, engine, BY_LENGTH, stays="different modules", has_expert=True)
        for engine in ("zero 1", "zero 2", "zero 3")
    },
    "resized expert": Case(masked, "zero 3", stays="different modules", has_expert=True),
    "four only": Case(masked, options=BY_LENGTH, stays="collate_fn fails", collate=four_only),
    "as loaded": Case(masked, options={"loss_kind": "as_loaded"}, stays='"as_loaded"'),
    "negatives": Case(negatives, stays="in-batch negatives"),
    "negatives on a pipeline": Case(negatives, "pipeline", stays="in-batch negatives"),
    "mixup": Case(mixup, stays="mixup"),
    "root of a mean": Case(lambda z, y: first_token(z, y).mean().sqrt(), stays="combines the samples"),
    "normalised by the batch": Case(normalised_by_the_batch, "zero 2", stays="neither the sum nor a mean"),
}
OWN_MEANS = "mixup", "negatives", "negatives on a pipeline", "root of a mean", "normalised by the batch"
"""These have no value on the whole batch that the config's micro-batches could give."""

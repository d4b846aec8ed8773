"""What is read from a loss's graph, and the gradient of its weighted parts, against plain PyTorch."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from dsbatch.monitor.loss.graph import declare
from dsbatch.monitor.loss.reading import LossReader, RowFactors
from dsbatch.policy.loss_laws import FP32, NOTHING, SAMPLES, Count, Split, laws_by_values, laws_that_fit

RANDOM = torch.Generator().manual_seed(0)
INPUTS = torch.randn(6, 5, 3, generator=RANDOM)
LABELS = torch.randint(4, (6, 5), generator=RANDOM).masked_fill(
    torch.arange(5) < torch.arange(6)[:, None] % 4, -100
)
WEIGHTS = torch.tensor([1.0, 2.0, 3.0, 9.0])
TARGETS = Count("targets", ("labels",), ignored=-100)


@pytest.fixture
def model():
    torch.manual_seed(0)
    return nn.Linear(3, 4)


def entropy(logits, labels, **options):
    return functional.cross_entropy(logits.transpose(1, 2), labels, **options)


def tail_of(model, loss, rows=range(6), kind="auto"):
    batch = {"inputs": INPUTS[list(rows)], "labels": LABELS[list(rows)]}
    return LossReader(kind).read(loss(model(batch["inputs"]), batch["labels"]), batch, len(rows)), batch


def count_of(model, loss, kind="auto"):
    """The count of the law that the graphs and the values leave, or None."""
    tails = [tail_of(model, loss, rows, kind) for rows in ([0, 1], [2, 3, 4, 5], range(6))]
    readings = [tail.kept.full_reading(batch, len(batch["labels"])) for tail, batch in tails]
    laws = laws_that_fit(readings, 0, [*readings[0].parts[0].amounts, NOTHING])
    return next((law.count for law in laws_by_values(laws, [Split(*readings)], 0, FP32)), None)


@pytest.mark.parametrize(
    ("loss", "count"),
    [
        (entropy, TARGETS),
        (lambda z, y: entropy(z[:, :-1], y[:, 1:]), TARGETS._replace(skips_first=True)),
        (lambda z, y: entropy(z, y, weight=WEIGHTS), TARGETS._replace(is_weighted=True)),
        (lambda z, y: 2 * entropy(z, y, reduction="sum") / 7, NOTHING),
        (lambda z, y: entropy(z, y, reduction="sum") / (y != -100).sum(), TARGETS),
        (lambda z, y: entropy(z, y) * ((y != -100).sum() / 50), NOTHING),  # As ms-swift has it.
        (lambda z, y: entropy(z, y, reduction="none").sum(1).mean(), SAMPLES),
        (lambda z, y: functional.mse_loss(z, torch.ones_like(z)), SAMPLES),
        (lambda z, y: entropy(z, y) / len(z), None),
        (lambda z, y: entropy(z - z.detach().mean(0), y), None),
    ],
)
def test_the_count_that_a_loss_divides_by(model, loss, count):
    assert count_of(model, loss) == count


def test_a_declared_mean_over_tokens_is_told_from_its_shifted_twin_by_values(model):
    assert count_of(model, entropy, "token_mean") == TARGETS
    assert count_of(model, lambda z, y: entropy(z[:, :-1], y[:, 1:]), "token_mean").skips_first
    assert count_of(model, entropy, "sample_mean") is None


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (lambda z: functional.cross_entropy(z[:, 0] @ z[:, 1].T, torch.arange(6)), "in-batch negatives"),
        (
            lambda z: functional.cross_entropy(torch.einsum("id,jd->ij", z[:, 0], z[:, 1]), torch.arange(6)),
            "in-batch",
        ),
        (lambda z: (z - z.mean(0)).square().mean(), "Mean operation"),
        (lambda z: z.flatten(0, 1).softmax(-1).mean(0).square().sum(), "Mean operation"),
        (lambda z: z.square().mean().sqrt(), "Mean operation"),
        (lambda z: z[:, 0, 0].topk(2).values.mean(), "Topk operation"),
        (lambda z: functional.mse_loss(z, torch.ones_like(z)).sqrt(), "whole batch's MseLoss"),
        (lambda z: (z - z.mean(1, keepdim=True)).square().mean(), None),
        (lambda z: torch.stack([z] * 6).sum(0).abs().mean(), None),
        (lambda z: z.transpose(0, 1).softmax(0).square().mean(), None),
    ],
)
def test_a_term_that_mixes_samples_shows_even_with_a_factor_of_0(model, term, words):
    tail, _ = tail_of(model, lambda z, y: entropy(z, y) + 0 * term(z))
    assert words in tail.kept.obstacle if words else tail.kept.obstacle is None


def test_a_regulariser_of_the_weights_mixes_nothing(model):
    tail, _ = tail_of(model, lambda z, y: entropy(z, y) + (model.weight @ model.weight.T - 1).norm())
    assert tail.kept.obstacle is None and tail.unknown_operation


def test_arithmetic_after_a_declared_loss_is_still_read(model):
    def loss(logits, labels):
        declare(own := logits.square().mean(), "sample_mean")
        return 3 * own

    tail, batch = tail_of(model, loss)
    [scale] = tail.kept.full_reading(batch, 6).parts[0].scales
    assert (tail.unknown_operation, scale.source, scale.factor, scale.divisor) == (None, "sample_mean", 3, 1)


def test_a_saved_tensor_that_a_hook_has_taken_away_is_not_read(model):
    held = {}

    def offload(tensor):
        held[key := object()] = tensor.detach()
        return key

    with torch.autograd.graph.saved_tensors_hooks(
        offload, held.pop
    ):  # As TRL's, it gives a tensor back once.
        tail, _ = tail_of(model, entropy)
    assert tail.unknown_operation
    tail.weighted([1.0]).backward()


def test_half_precision_does_not_round_a_count():
    logits, labels = torch.zeros(1001, 2, dtype=torch.bfloat16, requires_grad=True), torch.zeros(1001).long()
    kept = LossReader("auto").read(functional.cross_entropy(logits, labels), (logits, labels), 1001).kept
    assert kept.full_reading((logits, labels), 1001).parts[0].scales[0].divisor == 1001


@pytest.mark.parametrize("is_in_place", [False, True])
def test_each_part_and_each_row_gets_its_own_weight(model, is_in_place):
    by_row = torch.tensor([0.5, 2, 0, 1, 3, 1])
    logits = model(INPUTS)
    losses = entropy(logits, LABELS, reduction="none")
    expected = (losses * by_row[:, None]).sum() / (LABELS != -100).sum() + 0.25 * logits.abs().mean()
    gradient = torch.autograd.grad(expected, model.weight)[0]

    logits = model(INPUTS)
    loss = entropy(logits, LABELS) + logits.abs().mean()
    tail = LossReader("auto").read(loss, {"labels": LABELS}, 6)
    weights = [RowFactors(by_row.repeat_interleave((LABELS != -100).sum(1))), 0.25]
    value = tail.weigh_in_place(weights) if is_in_place else (loss := tail.weighted(weights))
    loss.backward()
    assert value.item() == pytest.approx(expected.item()) and torch.allclose(
        model.weight.grad, gradient, atol=1e-6
    )


@pytest.mark.parametrize("loss", [entropy, lambda z, y: (z[..., 0] * (y > 0)).sum() / (y > 0).sum()])
def test_a_mean_over_nothing_adds_nothing_at_weight_0(model, loss):
    tail, _ = tail_of(model, lambda z, y: loss(z, torch.full_like(y, -100)))
    (weighted := tail.weighted([0.0])).backward()
    assert weighted.item() == 0 and not model.weight.grad.any()

"""One micro-batch's loss, between forward and backward: reading it, and weighting its parts."""

import math
import zlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.nn import functional

from dsbatch.data.collating import sequence_of
from dsbatch.data.masked_targets import IGNORED
from dsbatch.monitor.loss.counts import amount_of, candidate_counts, counted_tensor, label_counts
from dsbatch.monitor.loss.graph import (
    ChunkedClasses,
    Number,
    Term,
    class_weights_of,
    declare,
    input_shape,
    signed,
    terms_of,
)
from dsbatch.monitor.loss.mixing import MixingSearch, depends_on_the_batch
from dsbatch.monitor.loss_weights import weighted_loss
from dsbatch.policy.loss_kinds import DECLARED_KINDS
from dsbatch.policy.loss_laws import KNOWN, UNKNOWN, Count, LossReading, PartReading, Scale

OPAQUE = "opaque"
"""In place of a `loss_kind`: the loss is taken as one part, whose graph says nothing."""
_FP32_PRECISION = 1e-5
_DIFFERENCE_PRECISION = 1e-6


class RowFactors(NamedTuple):
    """A factor for each target of a cross-entropy that is not ignored, in their order."""

    factors: torch.Tensor


Weight = float | RowFactors


@dataclass(frozen=True)
class Part:
    """What is kept of a part of the loss. It holds no node, so backward can free the graph."""

    operations: tuple[Hashable, ...]
    scales: Sequence[Term]
    value: torch.Tensor
    targets: torch.Tensor | None = None
    ignored: int = IGNORED
    class_weights: torch.Tensor | None = None
    classes: int = 0

    def candidates(self, batch: Any) -> list[Count]:
        is_weighted = self.targets is not None and self.class_weights is not None
        return candidate_counts(batch, self.ignored, is_weighted=is_weighted)

    def copied(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "Part":
        """The part with a `copy` of each tensor that a reading takes a number from."""

        def copies(numbers: Sequence[Number]) -> tuple[Number, ...]:
            return tuple(copy(each) if _is_computed(each) else each for each in numbers)

        scales = [
            term._replace(factors=copies(term.factors), divisors=copies(term.divisors))
            for term in self.scales
        ]
        class_weights = None if self.class_weights is None else copy(self.class_weights)
        return replace(self, scales=scales, value=copy(self.value), class_weights=class_weights)

    def has_targets_of(self, count: Count, batch: Any) -> bool:
        counted = counted_tensor(count, batch) if count.kind == "targets" else None
        if self.targets is None or counted is None:
            return False
        own = self.targets[self.targets != self.ignored]
        return torch.equal(own.cpu().long(), counted[counted != count.ignored].cpu().long())


@dataclass(frozen=True)
class KeptLoss:
    """A micro-batch's loss, whose numbers may still be on the device."""

    parts: Sequence[Part]
    obstacle: str | None
    rounding: float

    def copied(self, copy: Callable[[torch.Tensor], torch.Tensor]) -> "KeptLoss":
        return replace(self, parts=[part.copied(copy) for part in self.parts])

    def reading(
        self, amounts: Sequence[Mapping[Count, float]], batch: Any = None, **fields: Any
    ) -> LossReading:
        """This waits for the device. `amounts` is by part, and `fields` are more of the reading's own."""
        labels = label_counts(batch)
        parts = []
        for part, own in zip(self.parts, amounts, strict=True):
            weights = part.class_weights
            checksum = None if weights is None else zlib.crc32(weights.float().cpu().numpy().tobytes())
            scales = list(map(_scale_of, part.scales))
            aligned = frozenset(count for count in own if part.has_targets_of(count, batch))
            form = *part.operations, checksum
            parts.append(PartReading(form, scales, _as_float(part.value), own, labels, aligned, part.classes))
        numbers = (
            each for part in self.parts for term in part.scales for each in term.factors + term.divisors
        )
        precision = max([_FP32_PRECISION, *map(_precision_of, numbers)])
        return LossReading(parts, precision, self.obstacle, self.rounding, **fields)

    def full_reading(self, batch: Any, samples: int, **fields: Any) -> LossReading:
        """The reading with every count that the loss might divide by."""
        amounts = [
            {
                count: amount_of(count, batch, samples, part.class_weights)
                for count in [*part.candidates(batch), *label_counts(batch)]
            }
            for part in self.parts
        ]
        return self.reading(amounts, batch, **fields)


class LossReader:
    """Reads the losses of one job."""

    def __init__(self, loss_kind: str) -> None:
        self.kind = loss_kind
        self.mixing = MixingSearch()

    def read(self, loss: torch.Tensor, batch: Any, samples: int) -> "LossTail":
        if self.kind in (*DECLARED_KINDS, OPAQUE):
            declare(loss, self.kind)
        terms = terms_of(loss)
        obstacle = None
        if self.kind == "auto" and terms:
            sequence = sequence_of(batch)
            tokens = samples if sequence is None else math.prod(sequence.shape[:2])
            obstacle = self.mixing.obstacle(loss.grad_fn, terms, samples, tokens)
        return LossTail(loss, terms, obstacle)


class LossTail:
    """The end of a loss's graph. Its parts are each cross-entropy, and then all other terms together."""

    def __init__(self, loss: torch.Tensor, terms: Sequence[Term], obstacle: str | None) -> None:
        self._loss = loss
        by_node: dict[Any, list[Term]] = {}
        self._others: list[Term] = []
        for term in terms:
            (by_node.setdefault(term.node, []) if term.is_cross_entropy else self._others).append(term)
        self._cross_entropies = list(by_node.values())
        types = {loss.dtype, *(term.node._input_metadata[0].dtype for term in terms if term.source == KNOWN)}
        self.kept = KeptLoss(self._parts(), obstacle, 2 * max(torch.finfo(each).eps for each in types))

    @property
    def unknown_operation(self) -> str | None:
        """The name of the first term that is neither one of PyTorch's losses nor declared."""
        if not self._cross_entropies and not self._others:
            return "no gradient"
        return next(
            (term.node.name().partition("Backward")[0] for term in self._others if term.source == UNKNOWN),
            None,
        )

    def others_read_the_batch(self) -> bool:
        """False if the terms besides the cross-entropies come from the weights alone."""
        return depends_on_the_batch([term.node for term in self._others])

    def weighted(self, weights: Sequence[Weight]) -> torch.Tensor:
        """The loss with each part times its weight. A part of weight 0 adds nothing, even if it is NaN."""
        if factor := _common_factor(weights):
            return self._loss if factor == 1 else weighted_loss(self._loss, factor)
        root_weight, value = self._scale_parts(weights)
        weighted: torch.Tensor = _WithValue.apply(self._loss.float() * root_weight, value)
        return weighted

    def weigh_in_place(self, weights: Sequence[Weight]) -> torch.Tensor:
        """As `weighted`, but backward must get the loss itself. Returns its weighted value, in fp32.

        At ZeRO 0, DeepSpeed 0.20 divides by the accumulation only if backward starts at an output of the
        model. Another tensor would thus get another gradient than the unmodified job's.
        """
        loss, factor = self._loss, _common_factor(weights)
        root_weight, value = (
            (factor, factor * loss.detach().float()) if factor else self._scale_parts(weights)
        )
        if loss.grad_fn and root_weight != 1:
            loss.grad_fn.register_prehook(partial(_scaled, root_weight))
        return value.reshape(loss.shape)

    def _scale_parts(self, weights: Sequence[Weight]) -> tuple[float, torch.Tensor]:
        """Hook the parts' nodes. Returns the factor that is left for the root, and the weighted value."""
        count = len(self._cross_entropies)
        other_weight = weights[count] if len(weights) > count else 1.0
        assert isinstance(other_weight, float)
        value = torch.zeros((), device=self._loss.device)
        if self._others and other_weight:
            value = other_weight * self.kept.parts[count].value
            if any(isinstance(each, float) and not each for each in weights[:count]):
                value = value.nan_to_num()  # It is the loss less the cross-entropies, and one may be 0 / 0.
        elif self._others:
            for term in self._others:
                term.node.register_prehook(partial(_scaled, 0))
        # Terms other than a cross-entropy may feed each other, so they are scaled once, from the root.
        root_weight = other_weight or 1.0
        for terms, weight in zip(self._cross_entropies, weights, strict=False):
            value = value + _scale_cross_entropy(terms, weight, root_weight)
        return root_weight, value

    def _parts(self) -> list[Part]:
        whole = self._loss.detach().float().reshape(())
        is_alone = len(self._cross_entropies) == 1 and not self._others
        parts = []
        for terms in self._cross_entropies:
            node = terms[0].node
            ignored = signed(node._saved_ignore_index)
            chunked = ChunkedClasses.of(node)
            classes = chunked.classes if chunked else input_shape(node)[:2][-1]
            operations = "cross-entropy", len(terms), classes, ignored
            value = whole if is_alone else _values_by_target(terms).sum()
            parts.append(
                Part(
                    operations,
                    _without_nodes(terms),
                    value,
                    chunked.targets if chunked else node._saved_target,
                    ignored,
                    class_weights_of(node),
                    classes,
                )
            )
        if self._others or not parts:
            # All terms behind one declaration have its scale.
            terms = list(
                {term.declared_at or number: term for number, term in enumerate(self._others)}.values()
            )
            known = [term.node for term in terms if term.source == KNOWN]
            names = tuple(term.node.name() if term.source == KNOWN else term.source for term in terms)
            weights = [each.flatten() for each in map(class_weights_of, known) if each is not None]
            value = whole - sum(part.value for part in parts)
            if parts:  # What rounding leaves of the difference is no value.
                value = torch.where(value.abs() <= _DIFFERENCE_PRECISION * whole.abs(), 0, value)
            scales = _without_nodes(terms) or [Term(None)]
            parts.append(Part(names, scales, value, class_weights=torch.cat(weights) if weights else None))
        return parts


class _WithValue(torch.autograd.Function):
    """The value of its second argument, with the gradient of its first."""

    @staticmethod
    def forward(context: Any, loss: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return value.reshape(loss.shape).clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def _scale_cross_entropy(terms: Sequence[Term], weight: Weight, root_weight: float) -> torch.Tensor:
    """Scale the gradient that the node passes on, and return its weighted value."""
    node = terms[0].node
    targets = node._saved_target
    if isinstance(weight, RowFactors):
        if chunked := ChunkedClasses.of(node):
            chunked.has_row_factors = True
        places = (targets != signed(node._saved_ignore_index)).flatten().cumsum(0) - 1
        factors = weight.factors.to(targets.device)[places.clamp(0, len(weight.factors) - 1)].view(
            targets.shape
        )
    else:
        factors = torch.full(targets.shape, weight, device=targets.device)
    node.register_hook(_scaling(factors / root_weight))
    return torch.where(factors == 0, 0, factors * _values_by_target(terms)).sum()


def _scaling(factors: torch.Tensor) -> Callable[..., tuple[Any, ...]]:
    by_class = factors.unsqueeze(min(1, factors.dim()))

    def scale(gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
        return gradients[0].mul_(by_class).masked_fill_(by_class == 0, 0), *gradients[1:]

    return scale


@torch.no_grad()
def _values_by_target(terms: Sequence[Term]) -> torch.Tensor:
    """What each target of a cross-entropy adds to the loss. A mean over no targets gives zeros."""
    node = terms[0].node
    values = functional.nll_loss(
        node._saved_self,
        node._saved_target,
        node._saved_weight,
        ignore_index=signed(node._saved_ignore_index),
        reduction="none",
    ).float()
    scale = sum(math.prod(term.factors) / math.prod(term.divisors) for term in terms)
    return torch.where(values == 0, 0, values * torch.as_tensor(scale).reshape(()))


def _common_factor(weights: Sequence[Weight]) -> float:
    """The weight of all parts, or 0 if they have none in common."""
    first = weights[0]
    is_common = all(isinstance(each, float) and each == first for each in weights)
    return first if isinstance(first, float) and is_common else 0.0


def _scaled(factor: float, gradients: tuple[Any, ...]) -> tuple[Any, ...]:
    """A factor of 0 also removes a NaN."""
    return tuple(
        each if each is None else each * factor if factor else torch.zeros_like(each) for each in gradients
    )


def _without_nodes(terms: Sequence[Term]) -> list[Term]:
    return [term._replace(node=None, declared_at=None) for term in terms]


def _scale_of(term: Term) -> Scale:
    has_operands = bool(term.factors) or len(term.divisors) > (term.reduction == "mean")
    return Scale(term.source, _product(term.factors), _product(term.divisors), term.reduction, has_operands)


def _product(numbers: Sequence[Number]) -> float:
    return math.prod(map(_as_float, numbers), start=1.0)


def _as_float(number: Number) -> float:
    """`tolist` reads a tensor on the host directly, where `item` would dispatch an operator."""
    if isinstance(number, torch.Tensor) and not number.dim():
        return float(number.tolist())  # type: ignore[arg-type]
    return float(number)


def _is_computed(number: Number) -> TypeGuard[torch.Tensor]:
    """False for a Python number, which autograd saves as a tensor that no operator takes under a mode."""
    if not isinstance(number, torch.Tensor):
        return False
    return not (number.is_cpu and number.dtype in (torch.float64, torch.int64))


def _precision_of(number: Number) -> float:
    is_float = isinstance(number, torch.Tensor) and number.is_floating_point()
    return 2 * torch.finfo(number.dtype).eps if is_float else 0.0  # type: ignore[union-attr]

"""The terms of a loss, found by walking from `loss.grad_fn` through its linear arithmetic.

The walk reads no tensor's value, so it does not wait for the device. It is the same in any precision, and it
finds a term whose value or factor is 0.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from dsbatch.policy.loss_laws import KNOWN, UNKNOWN

Node = Any
Number = float | torch.Tensor

CROSS_ENTROPIES = {"NllLossBackward0", "NllLoss2DBackward0"}
POINTWISE_LOSSES = {
    *("MseLossBackward0", "SmoothL1LossBackward0", "HuberLossBackward0", "SoftMarginLossBackward0"),
    *("BinaryCrossEntropyBackward0", "BinaryCrossEntropyWithLogitsBackward0"),
}
_IDENTITIES = {
    *("ToCopyBackward0", "CloneBackward0", "AliasBackward0", "ViewBackward0", "UnsafeViewBackward0"),
    *("ReshapeAliasBackward0", "SqueezeBackward0", "SqueezeBackward1", "UnsqueezeBackward0"),
    "NanToNumBackward0",
    *("PreBackwardFunctionForModuleBackward", "PostBackwardFunctionModuleBackward"),  # ZeRO 3's hooks.
}
_SUMS = {"SumBackward0", "SumBackward1"}
_MEANS = {"MeanBackward0", "MeanBackward1"}
_SIGNS = {"AddBackward0": (1, 1), "AddBackward1": (1,), "SubBackward0": (1, -1), "SubBackward1": (1,)}
_SIGNS |= {"RsubBackward1": (-1,), "NegBackward0": (-1,)}
"""For each addition, the sign of each operand."""
_SMOOTHING = "MaskedFillBackward0", "NegBackward0", "SumBackward1"
_REDUCTIONS = "", "mean", "sum"
"""By the number that a loss's node has saved."""
_DECLARED = "dsbatch loss kind"
_CHUNKED = "dsbatch chunked loss"
_MOST_STEPS = 10_000


class Term(NamedTuple):
    """The loss has the sum of this node's values, times `factors`, and divided by `divisors`."""

    node: Node
    source: str = UNKNOWN
    """As in `Scale`."""
    factors: tuple[Number, ...] = ()
    divisors: tuple[Number, ...] = ()
    reduction: str = ""
    declared_at: Node = None

    @property
    def is_cross_entropy(self) -> bool:
        """True for a cross-entropy that reduces its batch itself, and whose gradient can be scaled alone."""
        return self.source == KNOWN and self.node.name() in CROSS_ENTROPIES and self.node._saved_reduction > 0


@dataclass
class ChunkedClasses:
    """What a cross-entropy stands for whose input has only the log-probability of each target."""

    targets: torch.Tensor
    classes: int
    has_row_factors: bool = False
    """True if the targets' gradients are scaled by different factors."""

    def mark(self, loss: torch.Tensor) -> None:
        if node := loss.grad_fn:
            node.metadata[_CHUNKED] = self  # type: ignore[index]

    @staticmethod
    def of(node: Node) -> "ChunkedClasses | None":
        chunked: ChunkedClasses | None = node.metadata.get(_CHUNKED)
        return chunked


class _Hidden(Exception):
    """A saved tensor was offloaded or dropped by a hook. Reading it could take it from backward."""


def declare(loss: Any, kind: str) -> None:
    """Mark a loss as one of that `loss_kind`. Arithmetic that is applied to it later is still read."""
    if isinstance(loss, torch.Tensor) and loss.grad_fn:
        node: Node = loss.grad_fn
        node.metadata[_DECLARED] = kind


def terms_of(loss: torch.Tensor) -> list[Term]:
    found: list[Term] = []
    pending = [Term(loss.grad_fn)] if loss.grad_fn else []
    for _ in range(_MOST_STEPS):
        if not pending:
            return _with_known_smoothing(found)
        term = pending.pop()
        if not term.declared_at and (kind := term.node.metadata.get(_DECLARED)):
            term = term._replace(source=kind, declared_at=term.node)
        try:
            if earlier := _through(term):
                pending += reversed(earlier)
            else:
                found.append(term if term.declared_at else _as_known_loss(term))
        except _Hidden:
            found.append(term)
    return found + pending


def input_shape(node: Node) -> tuple[int, ...]:
    """The shape of the node's first input that has a gradient."""
    earlier, number = next(edge for edge in node.next_functions if edge[0])
    return tuple(earlier._input_metadata[number].shape)


def output_shape(node: Node) -> tuple[int, ...]:
    return tuple(node._input_metadata[0].shape)


def signed(number: int) -> int:
    """An integer that a node has saved. PyTorch returns a negative one as unsigned."""
    return number - 2**64 if number >= 2**63 else number


def class_weights_of(node: Node) -> torch.Tensor | None:
    """The weights of the classes in a known loss, or of the positives in a binary cross-entropy."""
    name = "weight" if node.name() in CROSS_ENTROPIES else "pos_weight"
    return _saved(node, name) if hasattr(type(node), f"_saved_{name}") else None


def _through(term: Term) -> list[Term]:
    """The terms one node earlier, if the node scales all that it gets by one number. Otherwise none."""
    node, name = term.node, term.node.name()
    edges = [earlier for earlier, _ in node.next_functions]
    inputs = list(filter(None, edges))
    if name in _SIGNS and getattr(node, "_saved_alpha", 1) == 1:
        if name != "NegBackward0" and not _is_one_number(output_shape(node), term):
            return []  # It may broadcast, or be one of a model's many residual connections.
        return [
            term._replace(node=earlier) if sign > 0 else _multiplied(term._replace(node=earlier), -1.0)
            for earlier, sign in zip(edges, _SIGNS[name], strict=False)
            if earlier
        ]
    if name == "StackBackward0" and output_shape(node) == (len(edges),):
        return [term._replace(node=earlier) for earlier in inputs]
    if len(inputs) != 1:
        return []
    earlier = term._replace(node=inputs[0])
    if name in _IDENTITIES:
        return [earlier]
    if name in _SUMS:
        return [earlier._replace(reduction=term.reduction or "sum")]
    if name in _MEANS:
        size = math.prod(input_shape(node)) / max(1, math.prod(output_shape(node)))
        return [_divided(earlier, size)._replace(reduction="mean")]
    is_product = name in ("MulBackward0", "MulBackward1")
    if not is_product and not (name in ("DivBackward0", "DivBackward1") and edges[0]):
        return []
    if term.declared_at:
        return [earlier]
    operand = _saved(node, "other" if edges[0] else "self")
    if isinstance(operand, torch.Tensor) and not _is_one_number(operand.shape, term):
        return []
    return [_multiplied(earlier, operand) if is_product else _divided(earlier, operand)]


def _is_one_number(shape: Sequence[int], term: Term) -> bool:
    """Before a sum or a mean, a vector of one element is a value for each sample of a batch of one."""
    return not shape if term.reduction else math.prod(shape) == 1


def _with_known_smoothing(terms: list[Term]) -> list[Term]:
    """`cross_entropy` with `label_smoothing` adds a term, over the log-probabilities of its main one."""
    inputs = [
        term.node.next_functions[0][0]
        for term in terms
        if term.source == KNOWN and term.node.name() in CROSS_ENTROPIES
    ]

    def is_smoothing(node: Node) -> bool:
        for name in _SMOOTHING:
            if node.name() != name:
                return False
            node = node.next_functions[0][0]
        return node in inputs

    return [
        term._replace(source=KNOWN) if term.source == UNKNOWN and is_smoothing(term.node) else term
        for term in terms
    ]


def _as_known_loss(term: Term) -> Term:
    node, name = term.node, term.node.name()
    if name in CROSS_ENTROPIES:
        targets = _saved(node, "target")
        weights = _saved(node, "weight")
        if (total := _saved(node, "total_weight")).element_size() < 4:  # Half precision rounds a count.
            is_counted = targets != signed(node._saved_ignore_index)
            total = (is_counted * (1 if weights is None else weights.float()[targets * is_counted])).sum()
    elif name in POINTWISE_LOSSES:
        if hasattr(type(node), "_saved_weight") and _saved(node, "weight") is not None:
            return term  # A weight for each element may have been computed from the whole batch.
        class_weights_of(node)
        total = math.prod(input_shape(node))
    else:
        return term
    reduction = _REDUCTIONS[node._saved_reduction]
    if reduction == "mean":
        return _divided(term, total)._replace(source=KNOWN, reduction="mean")
    return term._replace(source=KNOWN, reduction=term.reduction or reduction)


def _multiplied(term: Term, factor: Number) -> Term:
    return term if term.declared_at else term._replace(factors=(*term.factors, factor))


def _divided(term: Term, divisor: Number) -> Term:
    return term if term.declared_at else term._replace(divisors=(*term.divisors, divisor))


def _saved(node: Node, name: str) -> Any:
    raw = getattr(node, f"_raw_saved_{name}", None)
    if getattr(raw, "unpack_hook", None) and not isinstance(raw.data, torch.Tensor):  # type: ignore[union-attr]
        raise _Hidden
    return getattr(node, f"_saved_{name}")

"""Finding operations in an autograd graph that combine the samples of a batch.

The search sees an operation whose result is multiplied by 0, which no comparison of values can. It is a veto:
an operation that it does not know, or that has no gradient, goes unseen.
"""

import math
import re
from collections.abc import Iterator, Sequence

import torch
from torch import nn

from dsbatch.monitor.loss.graph import (
    CROSS_ENTROPIES,
    POINTWISE_LOSSES,
    Node,
    Term,
    input_shape,
    output_shape,
    signed,
)

_ALONG_A_DIMENSION = {
    *("Sum", "Nansum", "Mean", "Prod", "Max", "Min", "Amax", "Amin", "Median", "Logsumexp"),
    *("Std", "Var", "StdMean", "VarMean", "Norm", "LinalgVectorNorm", "Softmax", "LogSoftmax"),
    *("Sort", "Topk", "Kthvalue", "Cumsum", "Cumprod", "Logcumsumexp", "Roll", "Flip"),
}
_PRODUCTS = {"Mm", "Bmm", "Cdist", "EuclideanDist"}
_LAYERS = {"Addmm", "Mm", "Bmm", "Convolution"}
"""Their result depends on the batch if one of their inputs has no gradient."""
_MOST_GRAPHS = 10_000


class MixingSearch:
    """It searches a graph only if none with as many nodes has been searched at that micro-batch."""

    def __init__(self) -> None:
        self.has_grouped_norms = True
        """False if the model has no BatchNorm module, so that no batch normalisation can be in groups."""
        self._last_number = 0
        self._found: dict[tuple[int, int], str | None] = {}
        self._harmless: set[str] = set()
        """Operations that were seen along a first dimension that was not the batch."""

    def obstacle(self, root: Node, terms: Sequence[Term], rows: int, tokens: int) -> str | None:
        """A clause that names what mixes the batch's rows, which have that many tokens in all."""
        number = root._sequence_nr()  # Nodes are numbered as they are made.
        key = number - self._last_number, rows
        self._last_number = number
        if key not in self._found:
            if len(self._found) >= _MOST_GRAPHS:
                self._found.clear()
            self._found[key] = self._search(terms, rows, tokens)
        return self._found[key]

    def forget(self) -> None:
        """Search the next graphs again, as code may change an operation and keep the number of nodes."""
        self._found.clear()

    def _search(self, terms: Sequence[Term], rows: int, tokens: int) -> str | None:
        if rows == 1:
            return None
        # A known loss reduces the batch, which is harmless only as the last operation.
        starts = [
            node for term in terms for node in (_inputs(term.node) if _is_loss(term.node) else [term.node])
        ]
        suspects = []
        from_batch: set[Node] = set()
        for node in _inputs_first(starts):
            name = _operation(node)
            sources = [earlier for earlier in _inputs(node) if earlier in from_batch]
            if sources or _reads_the_batch(node, name):
                from_batch.add(node)
            if not sources:
                continue
            if name == "Pdist" or (name in _PRODUCTS and len(sources) == 2 and _is_pairwise(node, rows)):
                return "the samples of a batch are compared with each other, as by in-batch negatives"
            if _is_loss(node) and node._saved_reduction:
                return f"a function is applied to a whole batch's {name}"
            if "BatchNorm" in name and not self.has_grouped_norms and _takes_batch_statistics(node):
                return "a batch normalisation outside any BatchNorm module combines the samples of a batch"
            if name == "Index" and _permutes_rows(node, rows):
                return "the samples of a batch are combined with others, as by mixup"
            if name not in _ALONG_A_DIMENSION or _operation(sources[0]) == "Stack":
                continue
            shape = input_shape(node)
            dimensions = _dimensions(node, len(shape))
            if len(dimensions) == len(shape) and math.prod(shape) > 1:
                suspects.append((name, True))
            elif 0 in dimensions and _is_batch_first(shape, rows, tokens):
                suspects.append((name, False))
            elif 0 in dimensions:
                self._harmless.add(name)
        names = [name for name, is_whole in suspects if is_whole or name not in self._harmless]
        return f"a {names[0]} operation combines the samples of a batch" if names else None


def depends_on_the_batch(nodes: Sequence[Node]) -> bool:
    return any(_reads_the_batch(node, _operation(node)) for node in _inputs_first(nodes))


def _inputs_first(starts: Sequence[Node]) -> Iterator[Node]:
    """Each node that leads to one of `starts`, after the nodes that lead to it."""
    seen: set[Node] = set()
    pending = [(node, False) for node in starts]
    while pending:
        node, is_ready = pending.pop()
        if is_ready:
            yield node
        elif node not in seen:
            seen.add(node)
            pending.append((node, True))
            pending += [(earlier, False) for earlier in _inputs(node)]


def _inputs(node: Node) -> list[Node]:
    return [earlier for earlier, _ in node.next_functions if earlier]


def _operation(node: Node) -> str:
    return re.sub(r"Backward\d*$", "", node.name())


def _is_loss(node: Node) -> bool:
    return node.name() in CROSS_ENTROPIES or node.name() in POINTWISE_LOSSES


def _reads_the_batch(node: Node, name: str) -> bool:
    """False for what is computed from the weights alone, as a regulariser is."""
    if hasattr(node, "variable"):
        return not isinstance(node.variable, nn.Parameter)  # The input of a pipeline's stage.
    if name in _LAYERS:
        return not all(earlier for earlier, _ in node.next_functions)
    return name.startswith("Embedding") or hasattr(node, "_forward_cls")  # A function with its own backward.


def _takes_batch_statistics(node: Node) -> bool:
    """Instance normalisation uses the same operation, on a batch of one."""
    return bool(getattr(node, "_saved_training", False)) and output_shape(node)[0] > 1


def _is_pairwise(node: Node, rows: int) -> bool:
    """True if the product of two activations has a row for each sample, and columns for all samples."""
    *groups, height, width = output_shape(node)
    return math.prod(groups) == 1 and height in (rows, 2 * rows) and width % rows == 0


def _permutes_rows(node: Node, rows: int) -> bool:
    shape, indices = input_shape(node), [getattr(each, "data", None) for each in node._raw_saved_indices]
    has_one_list = len(indices) == 1 and getattr(indices[0], "dtype", None) is torch.int64
    return shape[:1] == (rows,) and shape == output_shape(node) and has_one_list


def _dimensions(node: Node, count: int) -> set[int]:
    saved = getattr(node, "_saved_dim", getattr(node, "_saved_dims", None))
    listed = [saved] if isinstance(saved, int) else saved
    return {signed(each) % max(1, count) for each in listed} if listed else set(range(count))


def _is_batch_first(shape: tuple[int, ...], rows: int, tokens: int) -> bool:
    """A second dimension of the batch's size may be the batch, in a model that puts the sequence first."""
    return shape[0] in (rows, tokens) and not (len(shape) > 2 and shape[1] == rows)

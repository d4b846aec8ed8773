"""A model's graphs for training and for evaluation, each valid at any batch size."""

import linecache
import math
import operator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import fx, nn
from torch.fx.node import map_aggregate

from dsbatch.errors import SettingError
from dsbatch.models.calling import batch_of
from dsbatch.models.tracing.recorder import Obstacle, Parts, record
from dsbatch.models.tracing.symbols import derived

_SMALL, _LARGE = 3, 4
"""The two batch sizes that are traced. Comparing their graphs shows what depends on the batch size."""


@dataclass(frozen=True)
class Trace:
    graphs: dict[bool, fx.Graph]
    """The graph for training (True) and for evaluation (False)."""
    parts: dict[str, Any]


def trace(model: nn.Module, example: Any, *, trusts_children: bool) -> Trace:
    """`trusts_children` keeps the small children of an `nn.Sequential` whole, whatever they do."""
    opened, settled = _worth_opening(model, trusts_children), {model}
    while True:
        parts = Parts()
        try:
            graphs = {}
            for training in (True, False):
                model.train(training)
                small, large = (
                    record(model, batch_of(example, size), opened, parts, is_strict=not trusts_children)
                    for size in (_SMALL, _LARGE)
                )
                graphs[training] = _for_any_batch(small, large, model)
            return Trace(graphs, parts.by_name)
        except Obstacle as obstacle:
            if obstacle.fix == "none" or obstacle.module in settled:
                raise SettingError(_message(model, obstacle)) from None
            settled.add(obstacle.module)
            (opened.add if obstacle.fix == "open" else opened.discard)(obstacle.module)


def is_chain(module: nn.Module) -> bool:
    return type(module).forward is nn.Sequential.forward


def _worth_opening(model: nn.Module, trusts_children: bool) -> set[nn.Module]:
    """The modules to trace into: containers, and those too large a part of the model to be one layer."""

    def weight(module: nn.Module) -> int:
        return sum(any(p is not None for p in each._parameters.values()) for each in module.modules())

    total, trusted = weight(model), set(model.children()) if trusts_children else set()

    def is_opened(module: nn.Module) -> bool:
        own = weight(module)
        if getattr(module, "keep_whole", False) or isinstance(
            module, nn.MultiheadAttention | torch.jit.ScriptModule
        ):
            return False
        if module in trusted:
            return own > max(8, total / 4)
        is_container = is_chain(module) or isinstance(module, nn.ModuleList | nn.ModuleDict)
        return is_container or own > max(1, total / 4) or own > max(6, total / 12)

    return {model, *filter(is_opened, model.modules())}


def _for_any_batch(small: fx.Graph, large: fx.Graph, model: nn.Module) -> fx.Graph:
    """The small graph, made valid at any batch size by comparing it with the large one.

    A constant that came through `len` or `int`, and that scales with the batch size, is computed from the
    batch size again.
    """
    batch = next(node for node in small.nodes if node.meta.get("is_batch"))
    for graph in (small, large):
        _drop_unused(graph)
    positions = {node: position for graph in (small, large) for position, node in enumerate(graph.nodes)}
    for ours, theirs in list(zip_longest(small.nodes, large.nodes)):
        known: dict[str, Any] = next(
            (each.meta for each in (ours, theirs) if each and "line" in each.meta), {}
        )
        cause = "its operations change with the batch size, or from one call to the next"
        obstacle = Obstacle(known.get("module", model), cause, known.get("line", "its forward"))
        if not ours or not theirs or ours.meta.get("function") != theirs.meta.get("function"):
            raise obstacle
        if len(_leaves(ours)) != len(others := _leaves(theirs)):
            raise obstacle

        def merged(value: Any, others: Any = iter(others), obstacle: Obstacle = obstacle) -> Any:  # noqa: B008
            other = next(others)
            if isinstance(value, fx.Node) and positions[value] == positions.get(other, -1):
                return value
            if repr(value) == repr(other) and not isinstance(value, fx.Node):
                return value
            if type(value) is type(other) is int and value * _LARGE == other * _SMALL:
                return derived(small, operator.mul, batch, value // _SMALL)
            if type(value) is type(other) is float and math.isclose(value * _LARGE, other * _SMALL):
                return derived(small, operator.mul, batch, value / _SMALL)
            if type(value) is type(other) is float and math.isclose(value * _SMALL, other * _LARGE):
                return derived(small, operator.truediv, value * _SMALL, batch)
            raise obstacle

        with small.inserting_before(ours):
            ours.args, ours.kwargs = map_aggregate((ours.args, ours.kwargs), merged)
    return small


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        is_kept = (
            node.op in ("placeholder", "output") or node.meta.get("has_effect") or node.meta.get("is_batch")
        )
        if not node.users and not is_kept:
            graph.erase_node(node)


def _leaves(node: fx.Node) -> list[Any]:
    found: list[Any] = []
    map_aggregate((node.args, node.kwargs), found.append)
    return found


def _message(model: nn.Module, obstacle: Obstacle) -> str:
    name, kind = (
        next(n for n, each in model.named_modules() if each is obstacle.module),
        type(obstacle.module).__name__,
    )
    file, _, number = obstacle.line.rpartition(":")
    code = linecache.getline(file, int(number)).strip() if number.isdigit() else ""
    where = f"{obstacle.line} (`{code}`)" if code else obstacle.line
    fix = (
        "Set `keep_whole = True` on it" if name else "Move that into a submodule that has `keep_whole = True`"
    )
    subject = f"{name} ({kind})" if name else kind
    return f"Cannot trace {subject} at {where}: {obstacle.cause}. {fix}, to run it as it is."

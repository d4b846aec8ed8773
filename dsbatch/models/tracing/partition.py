"""Cutting a model's graphs into programs, one for each layer.

A layer starts near each block or call that has a weight matrix, at the place before it where the least
crosses. Normalisations, activations and pooling so join a neighbour.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import fx, nn

from dsbatch.models import wire
from dsbatch.models.batch_norm import has_batch_norm
from dsbatch.models.tracing.trace import Trace

_MOST_ANNOUNCED = 254
"""DeepSpeed describes a tuple in 256 numbers: two, and for each tensor two more and its shape."""
_Unit = tuple[str, int]
"""A part, and which use of it."""


@dataclass(frozen=True)
class Program:
    run: Callable[..., Any]
    """Of the layer and the values that it takes."""
    takes: list[wire.Kind] | None
    """None for the model's own inputs."""
    gives: list[wire.Kind] | None
    """None for the model's own output."""
    parts: Sequence[str]


def slice_trace(trace: Trace, children: Collection[nn.Module] = ()) -> list[dict[bool, Program]]:
    """For each layer, its programs by `training`. Each of `children` that is called starts a layer."""
    modes = {training: _Mode(graph, trace.parts, children) for training, graph in trace.graphs.items()}
    starts: dict[bool, list[int]] = {training: [0] for training in modes}
    last = dict.fromkeys(modes, -1)
    for unit in modes[True].units:
        if any(mode.units.get(unit, -1) <= last[training] for training, mode in modes.items()):
            continue  # One mode does without it, or in another order.
        places = {training: mode.best_start(last[training], unit) for training, mode in modes.items()}
        if last[True] >= 0 and all(places.values()):
            for training, place in places.items():
                starts[training].append(place)
        last = {training: mode.units[unit] for training, mode in modes.items()}
    programs = [
        [mode.program(*span) for span in pairwise([*starts[training], len(mode.steps)])]
        for training, mode in modes.items()
    ]
    return [dict(zip(modes, each, strict=True)) for each in zip(*programs, strict=True)]


class _Mode:
    """One graph. A place is the number of steps before it. A derived node is no step, but made as needed."""

    def __init__(self, graph: fx.Graph, parts: dict[str, Any], children: Collection[nn.Module]) -> None:
        self._parts, self._children = parts, children
        self._layer, *self._inputs = (node for node in graph.nodes if node.op == "placeholder")
        *self.steps, self._output = (
            n for n in graph.nodes if n.op != "placeholder" and not n.meta.get("is_derived")
        )
        self._made = dict.fromkeys(self._inputs, -1) | {node: place for place, node in enumerate(self.steps)}
        self._last_use: dict[fx.Node, int] = {}
        self._last_write: dict[int, int] = {}
        self.units: dict[_Unit, int] = {}
        uses: Counter[str] = Counter()
        spans: dict[int, list[int]] = {}
        for place, node in enumerate([*self.steps, self._output]):
            sources = self._sources(node)
            self._last_use |= dict.fromkeys(sources, place)
            self._last_write |= dict.fromkeys(node.meta.get("written", ()), place)
            names = [
                each.meta["part"]
                for each in (node, *sources)
                if "part" in each.meta and self._is_own(each, node)
            ]
            if heavy := next((name for name in names if self._is_heavy(parts[name])), None):
                self.units[heavy, uses[heavy]] = place
                uses[heavy] += 1
            for key in (key for name in names for key in _changing(parts[name])):
                spans.setdefault(key, []).append(place)
        # State that a pass changes must live in one layer, or its copies on two stages would part.
        self._joined = [
            (places[0], places[-1]) for key, places in spans.items() if key < 0 or key in self._last_write
        ]
        self._dtype = next((p.dtype for part in parts.values() for p in parameters_of(part)), torch.float32)

    def best_start(self, after: int, unit: _Unit) -> int:
        """0 if there is no place after that step and up to the unit."""
        end = self.units[unit]
        is_child = isinstance(part := self._parts[unit[0]], nn.Module) and part in self._children
        places = [place for place in range(end if is_child else after + 1, end + 1) if self._can_cut(place)]
        sizes = {place: sum(node.meta.get("bytes", 0) for node in self._crossing(place)) for place in places}
        return min(reversed(places), key=sizes.__getitem__, default=0)

    def program(self, start: int, stop: int) -> Program:
        is_first, is_last = start == 0, stop == len(self.steps)
        taken, given = self._inputs if is_first else self._crossing(start), self._crossing(stop)
        graph = fx.Graph()
        parts: dict[str, None] = {}
        copies = {node: graph.placeholder(f"value_{n}") for n, node in enumerate([self._layer, *taken])}

        def copy(node: fx.Node) -> fx.Node:
            if node not in copies:
                copies[node] = graph.node_copy(node, copy)
                copies[node].meta = {}  # It would keep all of the model alive.
                parts.update({node.meta["part"]: None} if "part" in node.meta else {})
            return copies[node]

        for node in self.steps[start:stop]:
            copy(node)
        graph.output(fx.map_arg(self._output.args[0], copy) if is_last else [copy(node) for node in given])
        takes, gives = (
            None if is_end else list(map(_kind, nodes))
            for is_end, nodes in ((is_first, taken), (is_last, given))
        )
        return Program(fx.GraphModule(nn.Module(), graph).forward, takes, gives, list(parts))

    def _sources(self, node: fx.Node) -> list[fx.Node]:
        """What it uses, directly or through derived nodes."""
        found = []
        for each in node.all_input_nodes:
            found += [each, *self._sources(each)] if each.meta.get("is_derived") else [each]
        return found

    def _is_own(self, source: fx.Node, node: fx.Node) -> bool:
        return source is node or source not in self._made

    def _is_heavy(self, part: Any) -> bool:
        is_child = isinstance(part, nn.Module) and part in self._children
        return is_child or any(parameter.dim() > 1 for parameter in parameters_of(part))

    def _crossing(self, place: int) -> list[fx.Node]:
        return [node for node, made in self._made.items() if made < place <= self._last_use.get(node, -1)]

    def _can_cut(self, place: int) -> bool:
        nodes = self._crossing(place)
        tensors = [node.meta for node in nodes if not node.meta.get("is_size")]
        if not nodes or not all("dtype" in each for each in tensors):
            return False
        if any(
            each["dtype"].is_complex or (each["dtype"].is_floating_point and each["dtype"] != self._dtype)
            for each in tensors
        ):
            return False
        # Sent, two views of one storage become two tensors, and a write to one would miss the other.
        shared = [key for key, count in Counter(each["storage"] for each in tensors).items() if count > 1]
        return (
            sum(3 + node.meta.get("dims", 0) for node in nodes) <= _MOST_ANNOUNCED
            and all(self._last_write.get(key, -1) < place for key in shared)
            and not any(first < place <= last for first, last in self._joined)
        )


def parameters_of(part: Any) -> list[nn.Parameter]:
    return list(part.parameters()) if isinstance(part, nn.Module) else [part] * isinstance(part, nn.Parameter)


def _changing(part: Any) -> list[int]:
    """Keys for what of the part a pass may change: a tensor's storage, or below zero, a BatchNorm."""
    if isinstance(part, nn.Module):
        return [-id(module) for module in part.modules() if has_batch_norm([module])]
    return [part.untyped_storage()._cdata] if part.layout is torch.strided else []


def _kind(node: fx.Node) -> wire.Kind:
    if node.meta.get("is_size"):
        return wire.SIZE
    dtype: torch.dtype = node.meta["dtype"]
    return dtype if not dtype.is_floating_point else wire.LEARNING if node.meta["learns"] else wire.FIXED

"""Cutting a model's graphs into programs, one for each layer.

A layer starts near each block or call that has a weight matrix, at the point before it where the fewest bytes
cross the cut. Normalisations, activations and pooling therefore join a neighbouring layer.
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
"""DeepSpeed describes a tuple in at most 256 numbers: a header of two, and two plus the shape per tensor."""
_Unit = tuple[str, int]
"""A part's name, and the number of times that the graph has used the part before."""


@dataclass(frozen=True)
class Program:
    run: Callable[..., Any]
    """A function of the layer and its input values."""
    takes: list[wire.Kind] | None
    """The kind of each input, or None if the inputs are the model's own."""
    gives: list[wire.Kind] | None
    """The kind of each output, or None if the output is the model's own."""
    parts: Sequence[str]


def slice_trace(trace: Trace, children: Collection[nn.Module] = ()) -> list[dict[bool, Program]]:
    """Each layer's programs, keyed by `training`. Each of `children` that is called starts a layer."""
    modes = {training: _Mode(graph, trace.parts, children) for training, graph in trace.graphs.items()}
    starts: dict[bool, list[int]] = {training: [0] for training in modes}
    last = dict.fromkeys(modes, -1)
    for unit in modes[True].units:
        if any(mode.units.get(unit, -1) <= last[training] for training, mode in modes.items()):
            continue  # One of the modes does not use this part, or uses it in another order.
        positions = {training: mode.best_start(last[training], unit) for training, mode in modes.items()}
        if last[True] >= 0 and all(positions.values()):
            for training, position in positions.items():
                starts[training].append(position)
        last = {training: mode.units[unit] for training, mode in modes.items()}
    programs = [
        [mode.program(*span) for span in pairwise([*starts[training], len(mode.steps)])]
        for training, mode in modes.items()
    ]
    return [dict(zip(modes, each, strict=True)) for each in zip(*programs, strict=True)]


class _Mode:
    """The graph of one mode, training or evaluation.

    A position is the number of steps before it. A derived node is not a step: each layer that needs it
    recomputes it.
    """

    def __init__(self, graph: fx.Graph, parts: dict[str, Any], children: Collection[nn.Module]) -> None:
        self._parts, self._children = parts, children
        self._layer, *self._inputs = (node for node in graph.nodes if node.op == "placeholder")
        *self.steps, self._output = (
            n for n in graph.nodes if n.op != "placeholder" and not n.meta.get("is_derived")
        )
        self._made = dict.fromkeys(self._inputs, -1) | {
            node: position for position, node in enumerate(self.steps)
        }
        self._last_use: dict[fx.Node, int] = {}
        self._last_write: dict[int, int] = {}
        self.units: dict[_Unit, int] = {}
        uses: Counter[str] = Counter()
        spans: dict[int, list[int]] = {}
        for position, node in enumerate([*self.steps, self._output]):
            sources = self._sources(node)
            self._last_use |= dict.fromkeys(sources, position)
            self._last_write |= dict.fromkeys(node.meta.get("written", ()), position)
            names = [
                each.meta["part"]
                for each in (node, *sources)
                if "part" in each.meta and self._is_own(each, node)
            ]
            if heavy := next((name for name in names if self._is_heavy(parts[name])), None):
                self.units[heavy, uses[heavy]] = position
                uses[heavy] += 1
            for key in (key for name in names for key in _changing(parts[name])):
                spans.setdefault(key, []).append(position)
        # State that forward changes must live in one layer, or its copies on two stages would diverge.
        self._joined = [
            (positions[0], positions[-1])
            for key, positions in spans.items()
            if key < 0 or key in self._last_write
        ]
        self._dtype = next((p.dtype for part in parts.values() for p in parameters_of(part)), torch.float32)

    def best_start(self, after: int, unit: _Unit) -> int:
        """The cut after step `after` and up to `unit` that the fewest bytes cross, or 0 if there is none."""
        end = self.units[unit]
        is_child = isinstance(part := self._parts[unit[0]], nn.Module) and part in self._children
        positions = [
            position for position in range(end if is_child else after + 1, end + 1) if self._can_cut(position)
        ]
        sizes = {
            position: sum(node.meta.get("bytes", 0) for node in self._crossing(position))
            for position in positions
        }
        return min(reversed(positions), key=sizes.__getitem__, default=0)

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
        """The nodes that `node` uses, directly or through derived nodes."""
        found = []
        for each in node.all_input_nodes:
            found += [each, *self._sources(each)] if each.meta.get("is_derived") else [each]
        return found

    def _is_own(self, source: fx.Node, node: fx.Node) -> bool:
        return source is node or source not in self._made

    def _is_heavy(self, part: Any) -> bool:
        is_child = isinstance(part, nn.Module) and part in self._children
        return is_child or any(parameter.dim() > 1 for parameter in parameters_of(part))

    def _crossing(self, position: int) -> list[fx.Node]:
        return [node for node, made in self._made.items() if made < position <= self._last_use.get(node, -1)]

    def _can_cut(self, position: int) -> bool:
        nodes = self._crossing(position)
        tensors = [node.meta for node in nodes if not node.meta.get("is_size")]
        if not nodes or not all(each.get("is_on_device") for each in tensors):
            return False
        if any(
            each["dtype"].is_complex or (each["dtype"].is_floating_point and each["dtype"] != self._dtype)
            for each in tensors
        ):
            return False
        # Two views of one storage arrive at the next stage as separate tensors, so a later write to one would
        # not reach the other.
        shared = [key for key, count in Counter(each["storage"] for each in tensors).items() if count > 1]
        return (
            sum(3 + node.meta.get("dims", 0) for node in nodes) <= _MOST_ANNOUNCED
            and all(self._last_write.get(key, -1) < position for key in shared)
            and not any(first < position <= last for first, last in self._joined)
        )


def parameters_of(part: Any) -> list[nn.Parameter]:
    return list(part.parameters()) if isinstance(part, nn.Module) else [part] * isinstance(part, nn.Parameter)


def _changing(part: Any) -> list[int]:
    """Keys for the state of `part` that forward may change: a tensor's storage, or minus a BatchNorm's id."""
    if isinstance(part, nn.Module):
        return [-id(module) for module in part.modules() if has_batch_norm([module])]
    return [part.untyped_storage()._cdata] if part.layout is torch.strided else []


def _kind(node: fx.Node) -> wire.Kind:
    if node.meta.get("is_size"):
        return wire.SIZE
    dtype: torch.dtype = node.meta["dtype"]
    return dtype if not dtype.is_floating_point else wire.LEARNING if node.meta["learns"] else wire.FIXED

"""Numbers that record how they were computed from tensor sizes, so that a trace is valid at other sizes."""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx


class Symbol:
    node: fx.Node


class _Whole(Symbol, int):
    pass


class _Real(Symbol, float):
    pass


def symbol(value: float, node: fx.Node) -> Any:
    made: Symbol = _Whole(value) if isinstance(value, int) else _Real(value)
    made.node = node
    return made


def plain(value: Any) -> Any:
    return (
        int.__int__(value)
        if isinstance(value, _Whole)
        else float(value)
        if isinstance(value, _Real)
        else value
    )


def derived(graph: fx.Graph, function: Callable[..., Any], *operands: Any) -> fx.Node:
    """A node that any layer can recompute from the sizes that it depends on."""
    node = graph.call_function(
        function, tuple(each.node if isinstance(each, Symbol) else each for each in operands)
    )
    node.meta.update(is_derived=True, function=function)
    return node


def _method(function: Callable[..., Any], order: int) -> Callable[..., Any]:
    def method(self: Symbol, *other: Any) -> Any:
        if not all(isinstance(each, int | float) for each in other):
            return NotImplemented
        operands = (self, *other)[::order]
        value = function(*map(plain, operands))
        # A module may keep a size, and use it long after the trace.
        is_open = getattr(self.node.graph, "is_recording", False)
        is_one_trace = all(each.node.graph is self.node.graph for each in other if isinstance(each, Symbol))
        return (
            symbol(value, derived(self.node.graph, function, *operands))
            if is_open and is_one_trace
            else value
        )

    return method


for _kind in (_Whole, _Real):
    for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "neg"):
        setattr(_kind, f"__{_name}__", _method(getattr(operator, _name), 1))
        setattr(_kind, f"__r{_name}__", _method(getattr(operator, _name), -1))
    # A copied or pickled symbol becomes a plain number.
    setattr(_kind, "__reduce_ex__", lambda self, _: (type(plain(self)), (plain(self),)))  # noqa: B010

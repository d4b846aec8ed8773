"""What a search may change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

from dsbatch.batch import divisors


class Axis(NamedTuple):
    key: str
    values: tuple[Any, ...]
    own: Any = None
    """The user's value; None where the program chooses."""
    role: str = ""
    """The name that `--vary` has for it, if it has one."""


@dataclass(frozen=True)
class Point:
    micro_batch: int
    global_batch: int
    settings: tuple[tuple[str, Any], ...] = ()
    """Those that differ from the user's, sorted."""

    def value(self, axis: Axis) -> Any:
        return dict(self.settings).get(axis.key, axis.own)

    def at(self, axis: Axis, value: Any) -> "Point":
        others = [pair for pair in self.settings if pair[0] != axis.key]
        return replace(self, settings=tuple(sorted(others + [(axis.key, value)] * (value != axis.own))))


@dataclass(frozen=True)
class Space:
    own: Point
    axes: Sequence[Axis]
    global_batches: Sequence[int]
    listed_micro_batches: Sequence[int]
    """With none, all divisors."""
    accepted: Callable[[Point], Point | None]
    """The point without its settings that have no effect, or None if it is not valid."""
    least_split_first: bool = False
    may_fit: Callable[[Point], bool] = lambda _: True
    """By an estimate."""
    exclusion: Callable[[Point], str | None] = lambda _: None
    """Why a point must not be recommended. Only the user's own is launched despite that."""

    def micro_batches(self, global_batch: int) -> list[int]:
        listed = self.listed_micro_batches
        return [size for size in divisors(global_batch) if not listed or size in listed]

    def points(self) -> Iterator[Point]:
        """Valid or not."""
        for values, total in product(product(*(axis.values for axis in self.axes)), self.global_batches):
            point = Point(1, total)
            for axis, value in zip(self.axes, values, strict=True):
                point = point.at(axis, value)
            yield from (replace(point, micro_batch=size) for size in self.micro_batches(total))

    def needs_no_less(self, point: Point, other: Point) -> bool:
        """Whether `point` needs at least the memory of `other`."""
        mine, theirs = dict(point.settings), dict(other.settings)
        for axis in self.axes:
            if axis.role in ("seq_length", "buckets") and None not in (point.value(axis), other.value(axis)):
                if point.value(axis) < other.value(axis):
                    return False
                mine[axis.key] = theirs[axis.key] = None
        return mine == theirs and point.micro_batch >= other.micro_batch

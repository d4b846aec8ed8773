"""A parsed config file: its exact text, its values, and the position of each value in the text."""

import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

from dsbatch.errors import UnreadableError

MAX_DEPTH = 32
MAX_VALUES = 10_000
MAX_DIGITS = 100
"""A longer number could overflow a float, or take long to convert."""

KeyPath = tuple[str, ...]
REMOVED = object()
"""The value by which `set_value` removes a key."""


@dataclass(frozen=True)
class Span:
    """The text offsets of one `key: value` pair: the start of the key, and the start and end of the value."""

    key: int
    start: int
    end: int


@dataclass(frozen=True)
class Document:
    name: str
    """The file's name in messages."""
    text: str
    data: dict[str, Any]
    spans: dict[KeyPath, Span] = field(default_factory=dict)
    duplicates: list[tuple[KeyPath, Span]] = field(default_factory=list)
    """The pairs that are overridden by a later pair with the same key."""
    encoding: str = "utf-8"
    """Encoding `text` with this gives the file's bytes back, a byte-order mark included."""
    syntax: Literal["hjson", "yaml"] = "hjson"

    def line(self, path: KeyPath) -> int:
        """The line of the key at `path`. For a missing key, the line of the nearest enclosing section."""
        while path and path not in self.spans:
            path = path[:-1]
        return self.line_at(self.spans[path].key) if path else 1

    def line_at(self, offset: int) -> int:
        return bisect_right(self._line_ends, offset) + 1

    @cached_property
    def _line_ends(self) -> list[int]:
        return [match.end() for match in re.finditer(r"\r\n|\n|\r", self.text)]

    def to_bytes(self) -> bytes:
        return self.text.encode(self.encoding)


def lookup(data: Any, *path: str, default: Any = None) -> Any:
    """The value at `path`, or `default` if it is missing or null, or if a parent section is not a dict."""
    for key in path:
        if not isinstance(data, dict) or data.get(key) is None:
            return default
        data = data[key]
    return data


def set_value(data: dict[str, Any], path: Sequence[str], value: Any) -> None:
    """Set the key at `path`, adding missing sections. Sections are copied, so only `data` itself changes."""
    key, *rest = path
    if value is REMOVED and (not rest or key not in data):
        data.pop(key, None)
    elif rest:
        data[key] = dict(data[key]) if isinstance(data.get(key), dict) else {}
        set_value(data[key], rest, value)
    else:
        data[key] = value


def texts(data: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, str]]:
    """Every string in `data`, at any depth, with its path."""
    if isinstance(data, str):
        yield path, data
    elif isinstance(data, dict | list):
        for key, value in data.items() if isinstance(data, dict) else enumerate(data):
            yield from texts(value, (*path, str(key)))


def leaves(section: dict[str, Any], parents: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every value that is not a section, with its path. A list is one value."""
    for key, value in section.items():
        if isinstance(value, dict):
            yield from leaves(value, (*parents, key))
        else:
            yield (*parents, key), value


def dotted(path: KeyPath) -> str:
    return ".".join(key[:60] for key in path)


def check_limits(name: str, depth: int, values: int) -> None:
    """Raise if the parser of this file has exceeded the limit on nesting or on the number of values."""
    if depth > MAX_DEPTH:
        raise limit_error(f"{name}: It is nested more than {MAX_DEPTH} deep")
    if values > MAX_VALUES:
        raise limit_error(f"{name}: It holds more than {MAX_VALUES:,} values")


def limit_error(cause: str) -> UnreadableError:
    return UnreadableError(f"{cause}, the limit for a config. Is it the right file?")


def long_number_error(place: str) -> UnreadableError:
    return UnreadableError(
        f"{place}: This number has more than {MAX_DIGITS} digits, the limit for a config. "
        "Shorten it, or put it in quotes if it is text."
    )


def not_a_config(name: str) -> UnreadableError:
    return UnreadableError(f'{name} is not a config. One looks like {{"train_batch_size": 256}}.')

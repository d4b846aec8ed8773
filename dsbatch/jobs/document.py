"""A config file as it was saved: its text, its values, and where in the text each value stands."""

from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 32

KeyPath = tuple[str, ...]


@dataclass(frozen=True)
class Place:
    """Offsets into the text of one `key: value` pair."""

    key: int
    start: int
    end: int


@dataclass(frozen=True)
class Document:
    name: str
    """What messages call the file."""
    text: str
    data: dict[str, Any]
    places: dict[KeyPath, Place] = field(default_factory=dict)
    duplicates: list[tuple[KeyPath, Place]] = field(default_factory=list)
    """Pairs that a later one with the same key hides."""
    encoding: str = "utf-8"
    """Encoding `text` with this gives the file's bytes back, a byte-order mark included."""

    def line(self, path: KeyPath) -> int:
        """The line of the key at `path`, or of the nearest section around it that the file has."""
        while path and path not in self.places:
            path = path[:-1]
        return self.line_at(self.places[path].key) if path else 1

    def line_at(self, offset: int) -> int:
        before = self.text[:offset]
        return before.count("\n") + before.count("\r") - before.count("\r\n") + 1

    def to_bytes(self) -> bytes:
        return self.text.encode(self.encoding)


def lookup(data: Any, *path: str, default: Any = None) -> Any:
    """The value at `path`, whatever shape the data turns out to have."""
    for key in path:
        if not isinstance(data, dict) or data.get(key) is None:
            return default
        data = data[key]
    return data

"""The settings of a tool's job, gathered from its file, its flags and the files that it names."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from dsbatch.batch import MAX_SIZE
from dsbatch.job_files.findings import GPUS, Setting
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.offers import applied
from dsbatch.job_files.shell.text import Mark
from dsbatch.job_files.syntax.document import MAX_DEPTH, Document, KeyPath, lookup, set_value
from dsbatch.job_files.syntax.values import UnknownError, size_of

DEEPSPEED, ACCELERATE = "deepspeed", "accelerate"
"""The sections that hold the content of the linked files."""
UNKNOWN = object()
"""The value of a flag that cannot be determined without running the script."""


@dataclass(frozen=True)
class Options:
    """A key is a dotted path, with underscores between words even where the job has hyphens."""

    data: dict[str, Any]
    marks: Mapping[KeyPath, Mark]
    """Where each key is given. The empty path is the job itself."""
    gpus: int | None = None
    program: str = ""
    """The program and subcommand that a script starts."""
    is_open: bool = False
    """True if the job has more settings, which could not be read."""
    environment: Mapping[str, str] = field(default_factory=dict)

    def value(self, key: str) -> Any:
        return lookup(self.data, *key.split("."))

    def has(self, key: str) -> bool:
        return self.value(key) is not None

    def first(self, *keys: str) -> str:
        """The first of these keys that the job gives, or else the first of all."""
        return next(filter(self.has, keys), keys[0])

    def size(self, key: str, default: int | None = None) -> int:
        """Raises `UnknownError` if the value is unknown or is not a valid size."""
        size = self.gpus if key == GPUS else as_size(self.value(key))
        if key != GPUS and not self.has(key) and not self.is_open:
            size = default
        if size is None:
            raise UnknownError(key)
        return size

    def split(self, key: str) -> int:
        """A parallel size, which is 1 if it is absent or 0."""
        return self.size(key) if self.value(key) else 1

    def mark_of(self, path: KeyPath) -> Mark:
        while path not in self.marks:
            path = path[:-1]
        return self.marks[path]

    def changed(self, changes: Mapping[str, Setting]) -> "Options":
        data, layout = applied(self.data, Layout(self.gpus), tuple(changes.items()))
        return replace(self, data=data, gpus=layout.gpus)

    def with_values(self, values: Mapping[str, Any]) -> "Options":
        """Unlike `changed`, this takes any value, and False is a value."""
        data = dict(self.data)
        for key, value in values.items():
            path = key.split(".")[:MAX_DEPTH]
            old = lookup(data, *path)
            set_value(data, path, old | value if isinstance(value, dict) and isinstance(old, dict) else value)
        return replace(self, data=data)

    def with_section(self, name: str, data: Any, marks: Mapping[KeyPath, Mark]) -> "Options":
        inner = {(name, *path): mark for path, mark in marks.items()}
        return replace(self, data=self.data | {name: data}, marks={**self.marks, **inner})

    def own_keys(self) -> Iterator[str]:
        return (key for key in self.data if key not in (DEEPSPEED, ACCELERATE))


def options_of(document: Document) -> Options:
    data = {key.replace("-", "_"): value for key, value in document.data.items() if key != ACCELERATE}
    marks = {
        (*(key.replace("-", "_") for key in path[:1]), *path[1:]): mark
        for path, mark in marks_of(document).items()
    }
    return Options(data, marks)


def marks_of(document: Document) -> dict[KeyPath, Mark]:
    return {path: Mark(document.name, document.line(path)) for path in ((), *document.spans)}


def as_size(value: Any) -> int | None:
    if isinstance(value, str):
        return size_of(value)
    return value if type(value) is int and 0 < value <= MAX_SIZE else None


def word_value(word: str) -> Any:
    """A flag's word as the value that a settings file would give."""
    constants = {"true": True, "false": False, "none": None, "null": None, "0": 0}
    return size_of(word) or constants.get(word.lower(), word)

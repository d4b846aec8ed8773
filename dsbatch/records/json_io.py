"""Writing JSON with a format number, and reading it back into typed dataclasses."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any, TextIO, TypeVar

import msgspec

from dsbatch.errors import UnreadableError
from dsbatch.files import write_atomically

FORMAT = 1
_LARGEST = math.ldexp(1, 200)  # Products of a few such numbers still fit a float.
_Record = TypeVar("_Record")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, encode(content))


def encode(content: Mapping[str, Any]) -> bytes:
    return (_spread(content, "") + "\n").encode()


def _spread(value: Any, indent: str) -> str:
    """Indented JSON in which a list of numbers stays on one line, as it may have an entry for each rank."""
    inner = indent + "  "
    if isinstance(value, Mapping) and value:
        lines = [f"{inner}{json.dumps(key)}: {_spread(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], Mapping | list):
        return "[\n" + ",\n".join(inner + _spread(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def open_text(path: Path) -> TextIO:
    """Open a file in whichever of JSON's encodings it has."""
    with path.open("rb") as file:
        start = file.read(4)
    encoding = json.detect_encoding(start) if any(start) else "utf-8"  # A crash can leave NUL bytes.
    return path.open(encoding=encoding, errors="replace")


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content), errors="replace")
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error


def looks_like_record(path: Path) -> bool:
    """True if the file starts as every record does, or has nothing to lose."""
    with open_text(path) as file:
        return bool(re.match(r'[\s\0]*(\{\s*"format"\s*:\s*[0-9]|$)', file.read(4096)))


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def parse(text: str, where: str) -> dict[str, Any]:
    try:
        try:
            content = msgspec.json.decode(text)
        except msgspec.DecodeError:  # The slower parser also takes NaN, and says more about an error.
            content = json.loads(text, parse_constant=lambda _: None)
    except (ValueError, RecursionError) as error:
        raise damaged(where, f"it is not JSON ({error})") from error
    if not isinstance(content, dict) or "format" not in content:
        raise damaged(where, 'it has no "format"')
    if content["format"] != FORMAT:
        raise UnreadableError(
            f"{where} has format {content['format']!r}, and this dsbatch reads {FORMAT}. Upgrade dsbatch."
        )
    return content


def read_record(kind: type[_Record], path: Path) -> _Record:
    return decode(kind, read_text(path), str(path))


def decode(kind: type[_Record], text: str, where: str) -> _Record:
    return build(kind, parse(text, where), where)


def build(kind: type[_Record], content: Any, where: str) -> _Record:
    """Convert `content` to the dataclass `kind`. Keys that the dataclass does not have are ignored."""
    try:
        record = msgspec.convert(content, kind)
    except msgspec.ValidationError as error:
        raise damaged(where, str(error).replace(" - at ", " at ")) from error
    if not _is_bounded(record):
        raise damaged(where, "it has a number that is too large for any measurement")
    # msgspec leaves fields that took their default out of the instance, where `vars` would miss them.
    return replace(record)  # type: ignore[type-var]


def _is_bounded(value: Any) -> bool:
    """True if no number is too large to compute with. Untyped fields, such as a job, are not checked."""
    if isinstance(value, int | float):
        return abs(value) < _LARGEST
    if isinstance(value, list) and value and isinstance(value[0], int | float):
        with suppress(TypeError):  # A shortcut for the lists with an entry for each rank.
            return bool(max(value) < _LARGEST and min(value) > -_LARGEST)
    kind: Any = type(value)
    if is_dataclass(value):
        return all(_is_bounded(getattr(value, name)) for name in _typed_fields(kind))
    return not isinstance(value, list | dict) or all(
        map(_is_bounded, value.values() if isinstance(value, dict) else value)
    )


@cache
def _typed_fields(kind: Any) -> list[str]:
    return [spec.name for spec in fields(kind) if spec.type not in (dict[str, Any], dict[str, Any] | None)]


def damaged(where: str, cause: str) -> UnreadableError:
    return UnreadableError(f"{where} is not a dsbatch record: {cause}. Restore it, or measure again.")

"""Stored JSON with a format number, and its way back into typed dataclasses."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from dsbatch.errors import UnreadableError
from dsbatch.files import write_atomically

FORMAT = 1
_LARGEST = math.ldexp(1, 200)  # Products of a few such numbers still fit a float.
_Record = TypeVar("_Record")


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_atomically(path, (_spread(content, "") + "\n").encode())


def _spread(value: Any, indent: str) -> str:
    """Indented JSON in which a list of numbers keeps to one line, as it may have one for each rank."""
    inner = indent + "  "
    if isinstance(value, Mapping) and value:
        lines = [f"{inner}{json.dumps(key)}: {_spread(item, inner)}" for key, item in value.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], Mapping | list):
        return "[\n" + ",\n".join(inner + _spread(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)


def read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content), errors="replace")
    except OSError as error:
        raise UnreadableError(f"Cannot read {path}: {error.strerror}.") from error


def parse(text: str, where: str) -> dict[str, Any]:
    try:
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


def build(kind: type[_Record], content: dict[str, Any], where: str) -> _Record:
    """The dataclass `kind`, whose fields may be lists of other dataclasses. Unknown keys are left out."""
    values = {}
    for spec in fields(kind):  # type: ignore[arg-type]
        inner = next((each for each in get_args(spec.type) if is_dataclass(each)), None)
        if spec.name not in content:
            if spec.default is MISSING and spec.default_factory is MISSING:
                raise damaged(where, f'"{spec.name}" is missing')
        elif not has_type(value := content[spec.name], list[dict[str, Any]] if inner else spec.type):
            raise damaged(where, f'"{spec.name}" has a wrong value')
        else:
            values[spec.name] = (
                [build(inner, each, where) for each in value] if isinstance(inner, type) else value
            )
    return kind(**values)


def has_type(value: Any, kind: Any) -> bool:
    return _test(kind)(value)


@cache
def _test(kind: Any) -> Callable[[Any], bool]:
    origin, tests = get_origin(kind), [_test(argument) for argument in get_args(kind)]
    if origin is UnionType:
        return lambda value: any(test(value) for test in tests)
    if origin is list:
        return lambda value: isinstance(value, list) and all(map(tests[0], value))
    if origin is dict:
        return lambda value: isinstance(value, dict) and all(map(tests[1], value.values()))
    if kind in (int, float):
        return lambda value: isinstance(value, int | float) and abs(value) < _LARGEST
    return lambda value: kind is Any or isinstance(value, kind)


def damaged(where: str, cause: str) -> UnreadableError:
    return UnreadableError(f"{where} is not a dsbatch record: {cause}. Restore it, or measure again.")

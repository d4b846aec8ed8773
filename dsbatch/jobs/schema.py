"""Validate a config against the shipped JSON Schema, and put each fault in plain words."""

import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from dsbatch.errors import did_you_mean
from dsbatch.jobs.document import KeyPath
from dsbatch.jobs.findings import Finding

SCHEMA_FILE = Path(__file__).with_name("job.schema.json")

_KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text in quotes",
    "array": "a list in square brackets",
    "object": "a section in braces",
}


@cache
def schema() -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(SCHEMA_FILE.read_text(encoding="utf-8"))
    return loaded


def schema_findings(config: dict[str, Any]) -> Iterator[Finding]:
    reported: set[KeyPath] = set()
    for error in Draft202012Validator(schema()).iter_errors(config):
        path = tuple(map(str, error.absolute_path))
        if error.validator == "additionalProperties":
            yield from _unknown_keys(error, path)
        elif path not in reported:
            reported.add(path)
            yield Finding("error", path, f"{'.'.join(path)} is {shown(error.instance)}.", _fix(error))


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    text = text if len(text) <= 60 else f"{text[:57]}..."
    return f"the text {text}" if isinstance(value, str) else text


def _unknown_keys(error: ValidationError, path: KeyPath) -> Iterator[Finding]:
    assert isinstance(error.schema, dict) and isinstance(error.instance, dict)
    known = error.schema["properties"]
    for key in error.instance:
        if key not in known:
            cause = f'{".".join(path)} has no key "{key[:60]}".'
            yield Finding("error", (*path, key), cause, did_you_mean(key[:60], known))


def _fix(error: ValidationError) -> str:
    value, rule = error.instance, error.schema
    assert isinstance(rule, dict)
    if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?([eE][-+]?\d+)?|true|false", value):
        return f"Drop the quotes, and give {_wanted(rule)}."
    names = [name for option in rule.get("anyOf", [rule]) for name in option.get("enum", ())]
    if isinstance(value, str) and names and all(isinstance(name, str) for name in names):
        others = " Or give package.module:factory." if "anyOf" in rule else ""
        return did_you_mean(value[:60], names) + others
    return f"Give {_wanted(rule)}."


def _wanted(rule: dict[str, Any]) -> str:
    if "$ref" in rule:
        return _wanted(schema()["$defs"][rule["$ref"].rpartition("/")[2]])
    if "title" in rule:
        return str(rule["title"])
    if "anyOf" in rule:
        return " or ".join(_wanted(option) for option in rule["anyOf"])
    if "enum" in rule:
        return f"one of {', '.join(json.dumps(option) for option in rule['enum'])}"
    kinds = rule["type"] if isinstance(rule["type"], list) else [rule["type"]]
    wanted = " or ".join(_KINDS[kind] for kind in kinds if kind != "null")
    if "maximum" in rule:
        return f"{wanted} from {rule['minimum']} to {rule['maximum']:,}"
    return f"{wanted}, {rule['minimum']} or more" if "minimum" in rule else wanted

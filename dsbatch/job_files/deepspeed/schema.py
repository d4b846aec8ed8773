"""Validate a config against the shipped JSON Schema, and explain each violation in plain words."""

import copy
import json
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator, ValidationError

from dsbatch.errors import did_you_mean, nearest_word
from dsbatch.job_files.deepspeed.startup.launch import installed_release, release_of
from dsbatch.job_files.findings import Finding, Level
from dsbatch.job_files.syntax.document import KeyPath, dotted, lookup

SCHEMA_FILE = Path(__file__).with_name("job.schema.json")
PLACEHOLDER = re.compile(r"\$\{?\w|\{\{.*\}\}|^<.*>,?$|^%\(\w+\)|^@\w+@|^_*[A-Z][A-Z0-9_]{2,}(,|\s*(#|//)|$)")

_NUMBER = re.compile(r"\s*-?\d{1,30}(\.\d+)?([eE][-+]?\d{1,2})?\s*")
_BOOLEANS = dict.fromkeys(("1", "true", "t", "yes", "y", "on"), True)
_BOOLEANS |= dict.fromkeys(("0", "false", "f", "no", "n", "off"), False)
_KINDS = {
    "integer": "a whole number",
    "number": "a number",
    "boolean": "true or false",
    "string": "text in quotes",
    "array": "a list in square brackets",
    "object": "a section in braces",
}
_BOUNDS = {"minimum": "from", "exclusiveMinimum": "above", "maximum": "up to", "exclusiveMaximum": "below"}


@cache
def schema() -> dict[str, Any]:
    loaded: dict[str, Any] = json.loads(SCHEMA_FILE.read_text(encoding="utf-8"))
    return loaded


def is_typed_section(key: str) -> bool:
    """True if DeepSpeed parses this section with pydantic, which converts values and rejects unknown keys."""
    return key in schema()["x-deepspeed"]["sections"]


def validate(config: dict[str, Any]) -> tuple[dict[str, Any], list[Finding]]:
    """The config with the conversions that DeepSpeed makes, such as "2" to 2, and what is wrong with it."""
    converted, findings = config, dict[KeyPath, Finding]()
    for error in Draft202012Validator(schema()).iter_errors(config):
        path = tuple(map(str, error.absolute_path))
        if error.validator == "additionalProperties":
            findings |= {finding.path: finding for finding in _unknown_keys(error, path)}
        elif error.validator == "not":
            cause = f"DeepSpeed {_version()} has removed {dotted(path)}, and refuses a config that has it."
            findings[path] = Finding(_level_by_version(), path, cause, "Delete the key.")
        elif len(path) > 1 and is_typed_section(path[0]) and (value := _converted(error)) is not None:
            converted = copy.deepcopy(converted)
            lookup(converted, *path[:-1])[path[-1]] = value
            cause = f"{dotted(path)} is {shown(error.instance)}, which DeepSpeed has to convert."
            findings[path] = Finding("warning", path, cause, f"Write {json.dumps(value)}, with no quotes.")
        else:
            findings.setdefault(path, _wrong_value(error, path))
    return converted, list(findings.values())


def shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    text = text if len(text) <= 60 else f"{text[:57]}..."
    return f"the text {text}" if isinstance(value, str) else text


def _version() -> str:
    return str(schema()["x-deepspeed"]["version"])


@cache
def _level_by_version() -> Level:
    """The level for an unknown key: only a warning if the schema is not that of the installed DeepSpeed."""
    first, last = (release_of(schema()["x-deepspeed"][key]) for key in ("unchanged_since", "version"))
    return "error" if first <= installed_release() <= last else "warning"


def _unknown_keys(error: ValidationError, path: KeyPath) -> Iterator[Finding]:
    assert isinstance(error.schema, dict) and isinstance(error.instance, dict)
    known = error.schema["properties"]
    for key in (key for key in error.instance if key not in known):
        cause = f'{dotted(path)} has no key "{key[:60]}"'
        if path[0] == "dsbatch":
            yield Finding("error", (*path, key), f"{cause}.", did_you_mean(key, known))
        elif error.instance[key] != "auto":  # DeepSpeed drops "auto" values before it validates.
            fix = f'Did you mean "{near}"?' if (near := nearest_word(key, known, 0.75)) else "Delete it."
            cause += f", and DeepSpeed {_version()} refuses it."
            yield Finding(_level_by_version(), (*path, key), cause, fix)


def _converted(error: ValidationError) -> Any:
    """The value that pydantic would convert a wrongly typed value to, or None if it would reject it."""
    value, rule = error.instance, error.schema
    assert isinstance(rule, dict)
    made: Any = None
    if "boolean" in rule.get("type", ()):
        made = _BOOLEANS.get(str(value).lower())
    elif isinstance(value, str) and _NUMBER.fullmatch(value):
        if "number" in rule.get("type", ()):
            made = float(value)
        elif re.fullmatch(r"\s*-?\d+(\.0+)?\s*", value):
            made = int(value.partition(".")[0])
    return made if made is not None and Draft202012Validator(rule).is_valid(made) else None


def _wrong_value(error: ValidationError, path: KeyPath) -> Finding:
    value, rule = error.instance, error.schema
    assert isinstance(rule, dict)
    cause, fix = f"{dotted(path)} is {shown(value)}.", f"Give {_wanted(rule)}."
    if isinstance(value, str):
        names = [
            name for each in rule.get("anyOf", [rule]) for name in each.get("enum", ()) if name != "auto"
        ]
        if _NUMBER.fullmatch(value) or value in ("true", "false"):
            fix = f"Drop the quotes, and give {_wanted(rule)}."
        elif word := re.fullmatch(r"(True|False|None),?", value):
            fix = f"That is Python: write {word[1].lower().replace('none', 'null')}."
        elif names and nearest_word(value, filter(lambda name: isinstance(name, str), names), 0.6):
            fix = did_you_mean(value, filter(None, names))
        elif PLACEHOLDER.search(value):
            cause, fix = (
                f"{dotted(path)} is an unfilled placeholder, {shown(value)}.",
                f"Fill in {_wanted(rule)}.",
            )
    return Finding("error", path, cause, fix)


def _wanted(rule: dict[str, Any]) -> str:
    if "$ref" in rule:
        return _wanted(schema()["$defs"][rule["$ref"].rpartition("/")[2]])
    if "title" in rule:
        return str(rule["title"])
    if "anyOf" in rule:
        return ", or ".join(_wanted(option) for option in rule["anyOf"])
    if "enum" in rule:
        return f"one of {', '.join(json.dumps(each) for each in rule['enum'] if each not in (None, 'auto'))}"
    kinds = rule["type"] if isinstance(rule["type"], list) else [rule["type"]]
    only_auto = "string" if "pattern" in rule else None
    wanted = " or ".join(_KINDS[kind] for kind in kinds if kind not in ("null", only_auto))
    return " ".join([wanted, *(f"{word} {rule[key]:,}" for key, word in _BOUNDS.items() if key in rule)])

"""Reading variables, and the forms of `${...}` that cut or change their text."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.state import ARGUMENTS, DEFAULT_IFS, State, Value
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text, joined, one_of

UNSUPPORTED = "it uses syntax that dsbatch does not interpret"
_MAX_MATCH_CHARS = 1000
"""The length in characters above which a value is not matched against a pattern."""


@dataclass(frozen=True)
class Head:
    prefix: str
    """`#` for a length, `!` for indirection."""
    name: str
    index: str
    rest: Text


def head_of(inner: Text, expand: Callable[[Text], Text]) -> Head:
    match = re.match(r"([#!](?=\w))?(\w+|.?)(?:\[([^\]]*)\])?", inner.chars, re.DOTALL)
    assert match
    index = expand(inner[match.start(3) : match.end(3)]).chars.strip("\"'") if match[3] else ""
    name, index = (ARGUMENTS, match[2]) if match[2] in ("@", "*") else (match[2], index)
    return Head(match[1] or "", name, index, inner[match.end() :])


def read(state: State, name: str, mark: Mark, index: str = "") -> Value:
    variables, arguments = state.variables, state.variables.get(ARGUMENTS)
    if name == "0" or (name == "BASH_SOURCE" and index in ("", "0")):
        return state.value(name)
    if name == "#":
        if arguments is None:
            state.budget.spend(3 * len(variables))
            given = [int(each) for each in variables if re.fullmatch("[0-9]{1,3}", each)]
            return (Text.of(str(max(given, default=0)), mark).by_default("1"),)
        return (_length(state.value(ARGUMENTS), mark),)
    if name.isdigit() and arguments is not None:
        return _item(state.value(ARGUMENTS), int(name[:9]) - 1, mark)
    key = None if index in ("@", "*") else item_key(state, name, index or "0")
    if f"{name}[{key}]" in variables:
        return state.value(f"{name}[{key}]")
    if name not in variables:
        if name == "IFS":
            return (Text.of(DEFAULT_IFS, mark),)
        if name in ("?", "$", "!", "-", "RANDOM", "PWD", "HOME", "HOSTNAME", "USER"):
            return (Text.unknown(Gap("opaque", f"it comes from ${name}", name), mark),)
        where = "an argument" if name.isdigit() or name == ARGUMENTS else "which the script does not set"
        return (Text.unknown(Gap("outside", f"it comes from ${name}, {where}", name), mark),)
    if index in ("@", "*"):
        return state.value(name)
    if key is None or "A" in state.attributes_of(name):
        return unsupported(mark)
    return _item(state.value(name), int(key), mark)


def item_key(state: State, name: str, index: str) -> str | None:
    """The subscript that `index` stands for in an array, or None if it is unknown."""
    attributes = state.attributes_of(name)
    if "A" in attributes:
        return None if GAP in index else index
    number = joined(state.value(index)[:1]).chars if index.isidentifier() else index
    return number if re.fullmatch("0|[1-9][0-9]{0,8}", number) and "A?" not in attributes else None


def has_known_length(value: Value) -> bool:
    """False if an item has an unknown part, which may expand to several items or none."""
    return all(item.is_known or item.outside for item in value)


def is_supported(pattern: Text) -> bool:
    """True if `fnmatch` reads the pattern as bash does."""
    return pattern.is_known and not re.search(r"[(\\]|\[[\^:=.]", pattern.chars)


def unsupported(mark: Mark) -> Value:
    return (Text.unknown(Gap("opaque", UNSUPPORTED), mark),)


def changed(
    state: State,
    value: Value,
    head: Head,
    mark: Mark,
    pattern_of: Callable[[Text], Text],
    expand: Callable[[Text], Text],
) -> Value:
    if not head.prefix and not head.rest:
        return value
    text, rest = joined(value, " "), head.rest
    if head.prefix == "#" and head.index in ("@", "*"):
        return (_length(value, mark),)
    if not text.is_known:
        return (maybe(text, text),)
    if head.prefix == "!" and not rest and text.chars.isidentifier() and not head.index:
        return read(state, text.chars, mark)
    if not head.prefix and not head.index:
        if rest.chars in (",,", "^^") and text.chars.isascii():
            return (Text(text.chars.lower() if rest.chars == ",," else text.chars.upper(), text.marks),)
        if match := re.match("##?|%%?", rest.chars):
            pattern = pattern_of(rest[match.end() :])
            if is_supported(pattern) and len(text) <= _MAX_MATCH_CHARS:
                return (_trimmed(text, match[0], matcher(pattern.chars, state.budget)),)
        if match := re.fullmatch(r"/(/?)([\w ,.=-]+)(?:/|$)([^&]*)", rest.chars):
            new = expand(rest[match.start(3) :])
            if not re.search(r"[&\\]", new.chars):
                return (substituted(text, match[2], new, 0 if match[1] else 1, state.budget),)
    return (one_of([text, rest], mark),)


def maybe(text: Text, cause: Text) -> Text:
    """An unknown value that may hold any part of `text`. It is unknown for the same reason as `cause`."""
    return one_of([text], cause.gaps[0])


def substituted(text: Text, old: str, new: Text, count: int, budget: WorkBudget) -> Text:
    """`text` with the first `count` occurrences of `old` replaced, or all of them if `count` is 0."""
    budget.spend(30 + len(text) + 6 * len(old) + (count or text.chars.count(old)) * (10 + new.weight))
    return text.replaced(re.escape(old), new, count)


def matcher(pattern: str, budget: WorkBudget) -> Callable[[str], bool]:
    """A function that tests a string against a glob pattern."""
    # To compile a range, `re` visits every character in it, of which there can be 65,536 beyond ASCII.
    ranges = pattern.count("-") * (50 if pattern.isascii() else 30_000)
    budget.spend(200 + len(pattern) * (60 + len(pattern) // 4) + ranges)

    def matches(chars: str) -> bool:
        budget.spend(4 + len(chars) * len(pattern) // 32)
        return fnmatchcase(chars, pattern)

    return matches


def _trimmed(text: Text, symbol: str, matches: Callable[[str], bool]) -> Text:
    cuts = range(len(text) + 1)
    for cut in cuts if symbol in ("#", "%%") else reversed(cuts):
        if matches(text.chars[:cut] if "#" in symbol else text.chars[cut:]):
            return text[cut:] if "#" in symbol else text[:cut]
    return text


def _item(value: Value, index: int, mark: Mark) -> Value:
    """The array item at `index`. It is unknown after an unknown item, which may expand to several or none."""
    if has_known_length(value[:index]):
        return value[index : index + 1]
    return (maybe(Text(), joined(value[:index])),)


def _length(value: Value, mark: Mark) -> Text:
    text = joined(value)
    return Text.of(str(len(value)), mark) if text.is_known else maybe(Text(), text)

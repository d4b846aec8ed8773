"""Change a script's values where they are defined, and prove each edit by reading the script again."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import NamedTuple

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.jobs.document import KeyPath
from dsbatch.jobs.megatron.arguments import GLOBAL, GPUS, MICRO, NUMBERS, Setting, size_of
from dsbatch.jobs.megatron.checking import mark_of, why_unknown
from dsbatch.jobs.megatron.embedded import configs_of
from dsbatch.jobs.megatron.script import Script
from dsbatch.jobs.shell.text import Mark, Text

_ACCUMULATION = re.compile(r"(^|_)(gas|gacc|acc|accum\w*|(n|num)_?(mb|micro_?batch\w*))(_|$)", re.IGNORECASE)
_PLAIN = re.compile(r"[\w.,:/+-]+")
Span = tuple[int, int]


class Wrong(NamedTuple):
    """A flag or a key of the JSON that is not yet as wanted."""

    name: str
    text: Text | None
    wanted: Setting


def with_settings(script: Script, flags: Mapping[str, Setting], keys: Mapping[KeyPath, int]) -> Script:
    """`keys` are for the JSON, where it has them. No other size changes."""
    for flag, value in flags.items():
        if not _PLAIN.fullmatch(flag) or not _PLAIN.fullmatch(str(value)):
            raise DsbatchError(
                f"--{flag} {value} would need quotes in a script. Use letters, digits and .,:/+-"
            )
    failure = None
    for follows_formulas in (True, False):
        try:
            edited = _edited(script, flags, keys, follows_formulas)
            _check_others(script, edited, flags)
            return edited
        except DsbatchError as error:
            failure = error
    assert failure
    raise failure


def followers(before: Script, after: Script, asked: Mapping[str, Setting]) -> list[str]:
    """The other flags whose values the edit has changed."""

    def spelt(script: Script, name: str) -> list[str] | None:
        return [word.chars for word in script.flags[name].words] if name in script.flags else None

    return [
        name
        for name in before.flags | after.flags
        if name not in asked and spelt(before, name) != spelt(after, name)
    ]


def _edited(
    script: Script, flags: Mapping[str, Setting], keys: Mapping[KeyPath, int], follows_formulas: bool
) -> Script:
    for _ in range(3 * (len(flags) + len(keys)) + 1):
        # A formula may come right by itself, once the numbers in it have changed.
        wrong = sorted(
            _wrong(script, flags, keys),
            key=lambda each: bool(each.text and each.text.marks[0].inputs is not None),
        )
        if not wrong:
            return script
        script = _mended(script, wrong[0], flags, keys, follows_formulas)
    mark = wrong[0].text.marks[0] if wrong[0].text else mark_of(script, wrong[0].name)
    raise _refusal(mark, wrong[0], "another size is taken from the same place")


def _wrong(script: Script, flags: Mapping[str, Setting], keys: Mapping[KeyPath, int]) -> Iterator[Wrong]:
    for name, wanted in flags.items():
        flag = script.flags.get(name)
        if flag and flag.gap:
            cause, fix = why_unknown(script, name)
            raise DsbatchError(f"{script.name}:{mark_of(script, name).line}: {cause} {fix}")
        if isinstance(wanted, bool):
            if wanted != bool(flag):
                yield Wrong(name, flag.name if flag else None, wanted)
        elif not flag or not _is_same(flag.value, wanted):
            yield Wrong(name, flag.value if flag else None, wanted)
    for config in configs_of(script):
        for path, wanted in keys.items():
            text = config.value(*path)
            if text and text.is_known and text.marks[0].file == script.name and not _is_same(text, wanted):
                yield Wrong(".".join(path), text, wanted)


def _is_same(text: Text, wanted: Setting) -> bool:
    return text.chars == str(wanted) or size_of(text.chars) == wanted


def _mended(
    script: Script,
    wrong: Wrong,
    flags: Mapping[str, Setting],
    keys: Mapping[KeyPath, int],
    follows_formulas: bool,
) -> Script:
    for text in _attempts(script, wrong, follows_formulas):
        with suppress(UnreadableError):
            edited = script.with_text(text)
            is_whole = len(edited.strays) == len(script.strays) and (
                wrong.text or not followers(script, edited, flags)
            )
            left = [each for each in _wrong(edited, flags, keys) if each.name == wrong.name]
            if is_whole and not any(_start(each) == _start(wrong) for each in left):
                return edited
    mark = wrong.text.marks[0] if wrong.text else mark_of(script, MICRO)
    if mark.file != script.name:
        raise _refusal(
            mark, wrong, "it is set outside the script" if mark.line else "it comes from --env", script
        )
    raise _refusal(mark, wrong, "no one place in the script holds it")


def _start(wrong: Wrong) -> int | None:
    return wrong.text.marks[0].start if wrong.text else None


def _attempts(script: Script, wrong: Wrong, follows_formulas: bool) -> Iterator[str]:
    if not wrong.text:
        yield from _insertions(script, wrong)
        return
    current = size_of(wrong.text.chars)
    if follows_formulas and wrong.name == GLOBAL and current and isinstance(wrong.wanted, int):
        for name, text in _inputs(wrong.text):
            if (
                _ACCUMULATION.search(name)
                and (count := size_of(text.chars))
                and not count * wrong.wanted % current
            ):
                yield _spliced(script, _spans(script, text), str(count * wrong.wanted // current))
    yield _spliced(script, _spans(script, wrong.text), "" if wrong.wanted is False else str(wrong.wanted))


def _inputs(text: Text) -> Iterator[tuple[str, Text]]:
    for name, inner in (text.marks[0].inputs or ()) if text else ():
        yield name, inner
        if inner and inner.marks[0].inputs:
            yield from inner.marks[0].inputs


def _spans(script: Script, text: Text) -> list[Span]:
    """Where the text stands, in each branch that sets it. None if it is not all in one place."""
    first, last = text.marks[0], text.marks[-1]
    spans = []
    for start, end in zip((first, *first.twins), (last, *last.twins), strict=False):
        is_formula = start.inputs is not None and start[:4] == end[:4]
        if (
            start.file != script.name
            or start.start < 0
            or not (is_formula or script.text[start.start : end.end] == text.chars)
        ):
            return []
        spans.append((start.start, end.end))
    return spans


def _spliced(script: Script, spans: list[Span], new: str) -> str:
    text = script.text
    for start, end in sorted(set(spans), reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _insertions(script: Script, wrong: Wrong) -> Iterator[str]:
    """Ahead of the micro-batch's flag, in its style."""
    neighbour, text = script.flags.get(MICRO), script.text
    if not neighbour or not (spans := _spans(script, neighbour.name)):
        return
    start, end = spans[0]
    name = wrong.name.replace("-", "_") if "_" in neighbour.name.chars else wrong.name
    new = f"--{name}" + (
        "" if wrong.wanted is True else f"{'=' if text[end : end + 1] == '=' else ' '}{wrong.wanted}"
    )
    places = [(start, new)]
    if (quote := text[start - 1 : start]) in ('"', "'"):
        places.append((start - 1, f"{quote}{new}{quote}"))
    for place, word in places:
        indent = re.split(r"[\r\n]", text[:place])[-1]
        ending = re.compile(r"( ?\\)?(\r\n|\n|\r)").search(text, place)
        if not indent.strip() and ending:
            yield f"{text[:place]}{word}{ending[0]}{indent}{text[place:]}"
        yield f"{text[:place]}{word} {text[place:]}"


def _check_others(before: Script, after: Script, asked: Mapping[str, Setting]) -> None:
    for name in followers(before, after, asked):
        is_ours = name == GPUS or name.startswith("eval-") or name == "expert-tensor-parallel-size"
        if name in NUMBERS and not is_ours:
            mark = mark_of(before, name)
            raise DsbatchError(
                f"{mark.file}:{mark.line}: --{name} follows from a size that would change. "
                "Write it as a number first."
            )


def _refusal(mark: Mark, wrong: Wrong, why: str, script: Script | None = None) -> DsbatchError:
    where = f"{mark.file}:{mark.line}" if mark.line or not script else script.name
    return DsbatchError(
        f"{where}: {wrong.name} cannot be changed, as {why}. Set it to {wrong.wanted} by hand."
    )

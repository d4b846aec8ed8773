"""Change a script's values where they are defined, and verify each edit by parsing the script again."""

import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Generic, NamedTuple

from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.findings import Setting
from dsbatch.job_files.scripts.effects import check_only_changes
from dsbatch.job_files.scripts.embedded import configs_of
from dsbatch.job_files.scripts.guards import guard_at
from dsbatch.job_files.scripts.script import AnyScript, LaunchScript
from dsbatch.job_files.shell.budget import MAX_WORK, WorkBudget
from dsbatch.job_files.shell.text import Mark, Text
from dsbatch.job_files.syntax.document import KeyPath
from dsbatch.job_files.syntax.values import size_of

_ACCUMULATION = re.compile(r"(^|_)(gas|gacc|acc|accum\w*|(n|num)_?(mb|micro_?batch\w*))(_|$)", re.IGNORECASE)
_PLAIN = re.compile(r"[\w.,:/+-]+")
Span = tuple[int, int]
_MAX_INPUTS = 100
_MAX_REREADING_WORK = 4 * MAX_WORK
_WORK_OF_COMPARING = 100_000


class PendingEdit(NamedTuple):
    """A flag, or a key of the DeepSpeed JSON, that does not have its wanted value yet."""

    name: str
    text: Text | None
    wanted: Setting


class Rereader(Generic[AnyScript]):
    """Parses the edited versions of a script, under one limit on the work for all of them."""

    def __init__(self, script: AnyScript) -> None:
        self._script, self._spent = script, 0

    def __call__(self, text: str) -> AnyScript | None:
        """The script with this text, or None if it cannot be read."""
        if self._spent + self._script.trace.budget.spent > _MAX_REREADING_WORK:
            raise DsbatchError(
                f"{self._script.name} takes too much work to read again after each edit. "
                "Change its values by hand, or give a script that holds just the launch."
            )
        budget, edited = WorkBudget(Mark(self._script.name, 1)), None
        with suppress(UnreadableError):
            edited = self._script.with_text(text, budget)
        self._spent += budget.spent + _WORK_OF_COMPARING
        return edited


def with_settings(
    script: AnyScript,
    flags: Mapping[str, Setting],
    keys: Mapping[KeyPath, int],
    *,
    original: AnyScript | None = None,
    following: Collection[str] = (),
) -> AnyScript:
    """The script with these flags, and with `keys` set wherever its DeepSpeed JSON already has them.

    Raises if any other value would differ from the `original`'s, which is by default the script itself.
    Only the `following` flags may.
    """
    for flag, value in flags.items():
        if not _PLAIN.fullmatch(flag) or not _PLAIN.fullmatch(str(value)):
            raise DsbatchError(
                f"--{flag} {value} would need quotes in a script. Use letters, digits and .,:/+-"
            )
    intended = {*flags, *(path[-1] for path in keys), *script.following_flags, *following}
    editor = _Editor(flags, keys, Rereader(script))

    def checked(follows_formulas: bool) -> AnyScript:
        edited = editor.edited(script, follows_formulas)
        check_only_changes(original or script, edited, intended)
        return edited

    with suppress(DsbatchError):
        return checked(follows_formulas=True)
    return checked(follows_formulas=False)


def dependent_flags(before: LaunchScript, after: LaunchScript, asked: Mapping[str, Setting]) -> list[str]:
    """The other flags whose values the edit has changed."""

    def words_of(script: LaunchScript, name: str) -> list[str] | None:
        return [word.chars for word in script.flags[name].words] if name in script.flags else None

    return [
        name
        for name in before.flags | after.flags
        if name not in asked and words_of(before, name) != words_of(after, name)
    ]


@dataclass(frozen=True)
class _Editor(Generic[AnyScript]):
    """Gives flags and JSON keys their wanted values, one edit at a time."""

    flags: Mapping[str, Setting]
    keys: Mapping[KeyPath, int]
    reread: Rereader[AnyScript]

    def edited(self, script: AnyScript, follows_formulas: bool) -> AnyScript:
        for _ in range(3 * (len(self.flags) + len(self.keys)) + 1):
            # Edit literals first: a formula may give the wanted value once its inputs have changed.
            pending = sorted(
                self._pending(script),
                key=lambda each: bool(each.text and each.text.marks[0].inputs is not None),
            )
            if not pending:
                return script
            script = self._applied(script, pending[0], follows_formulas)
        mark = pending[0].text.marks[0] if pending[0].text else script.mark_of(pending[0].name)
        raise _cannot_edit_error(mark, pending[0], "another size comes from the same definition")

    def _pending(self, script: LaunchScript) -> Iterator[PendingEdit]:
        for name, wanted in self.flags.items():
            flag = script.flags.get(name)
            if flag and flag.gap:
                cause, fix = script.why_unknown(name)
                raise DsbatchError(f"{script.name}:{script.mark_of(name).line}: {cause} {fix}")
            if isinstance(wanted, bool):
                if wanted != bool(flag):
                    yield PendingEdit(name, flag.name if flag else None, wanted)
            elif not flag or not _is_same(flag.value, wanted):
                yield PendingEdit(name, flag.value if flag else None, wanted)
        for config in configs_of(script):
            for path, wanted in self.keys.items():
                text = config.value(*path)
                is_editable = text and text.is_known and text.marks[0].file == script.name
                if text and is_editable and not _is_same(text, wanted):
                    yield PendingEdit(".".join(path), text, wanted)

    def _applied(self, script: AnyScript, edit: PendingEdit, follows_formulas: bool) -> AnyScript:
        guard = guard_at(script, spans_of(script, edit.text)) if edit.text else None
        attempts = (
            (spliced(script, [span], str(edit.wanted)) for span in guard.definitions)
            if guard
            else _attempts(script, edit, follows_formulas)
        )
        for text in attempts:
            if edited := self.reread(text):
                is_intact = len(edited.stray_flag_lines) == len(script.stray_flag_lines) and (
                    edit.text or not dependent_flags(script, edited, self.flags)
                )
                left = [each for each in self._pending(edited) if each.name == edit.name]
                if is_intact and not any(guard or _start(each) == _start(edit) for each in left):
                    return edited
        if guard:
            raise DsbatchError(
                f"{script.name}:{guard.line}: {edit.name} cannot be set to {edit.wanted}, as this line "
                f"limits ${guard.variable}. Choose a size within the limit, or change the limit by hand."
            )
        mark = edit.text.marks[0] if edit.text else script.launches[0].mark
        if mark.file != script.name:
            raise _cannot_edit_error(
                mark, edit, "it is set outside the script" if mark.line else "it comes from --env", script
            )
        raise _cannot_edit_error(mark, edit, "it has no single definition in the script")


def _is_same(text: Text, wanted: Setting) -> bool:
    return text.chars == str(wanted) or size_of(text.chars) == wanted


def _start(edit: PendingEdit) -> int | None:
    return edit.text.marks[0].start if edit.text else None


def _attempts(script: LaunchScript, edit: PendingEdit, follows_formulas: bool) -> Iterator[str]:
    if not edit.text:
        yield from _insertions(script, edit)
        return
    current = size_of(edit.text.chars)
    if (
        follows_formulas
        and edit.name in script.global_batch_flags
        and current
        and isinstance(edit.wanted, int)
    ):
        for name, text in islice(inputs_of_formula(edit.text), _MAX_INPUTS):
            if (
                _ACCUMULATION.search(name)
                and (count := size_of(text.chars))
                and not count * edit.wanted % current
                and not guard_at(script, spans_of(script, text))
            ):
                yield spliced(script, spans_of(script, text), str(count * edit.wanted // current))
    yield spliced(script, spans_of(script, edit.text), "" if edit.wanted is False else str(edit.wanted))


def inputs_of_formula(text: Text) -> Iterator[tuple[str, Text]]:
    for name, inner in (text.marks[0].inputs or ()) if text else ():
        yield name, inner
        if inner and inner.marks[0].inputs:
            yield from inner.marks[0].inputs


def spans_of(script: LaunchScript, text: Text) -> list[Span]:
    """The spans of the script that define `text`, one per branch. Empty unless each is contiguous."""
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


def spliced(script: LaunchScript, spans: list[Span], new: str) -> str:
    text = script.text
    for start, end in sorted(set(spans), reverse=True):
        text = text[:start] + new + text[end:]
    return text


def _insertions(script: LaunchScript, edit: PendingEdit) -> Iterator[str]:
    """Variants of the script with the missing flag inserted before another size, in the same style."""
    neighbours = (
        script.flags[name].name for name in (*script.size_flags, *script.flags) if name in script.flags
    )
    text = script.text
    if not (spans := next(filter(None, (spans_of(script, name) for name in neighbours)), None)):
        return
    start, end = spans[0]
    new = script.spelled(edit.name) + (
        "" if edit.wanted is True else f"{'=' if text[end : end + 1] == '=' else ' '}{edit.wanted}"
    )
    insertions = [(start, new)]
    if (quote := text[start - 1 : start]) in ('"', "'"):
        insertions.append((start - 1, f"{quote}{new}{quote}"))
    for offset, word in insertions:
        indent = re.split(r"[\r\n]", text[:offset])[-1]
        ending = re.compile(r"( ?\\)?(\r\n|\n|\r)").search(text, offset)
        if not indent.strip() and ending:
            yield f"{text[:offset]}{word}{ending[0]}{indent}{text[offset:]}"
        yield f"{text[:offset]}{word} {text[offset:]}"


def _cannot_edit_error(
    mark: Mark, edit: PendingEdit, why: str, script: LaunchScript | None = None
) -> DsbatchError:
    where = f"{mark.file}:{mark.line}" if mark.line or not script else script.name
    return DsbatchError(f"{where}: {edit.name} cannot be changed, as {why}. Set it to {edit.wanted} by hand.")

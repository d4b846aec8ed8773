"""Findings about a script as bash would run it, whichever tool it starts."""

from collections.abc import Iterator

from dsbatch.job_files.findings import Finding, Placed
from dsbatch.job_files.scripts.script import LaunchScript
from dsbatch.job_files.shell.text import Mark


def shell_findings(script: LaunchScript) -> Iterator[Placed]:
    top = Mark(script.name, 1)
    if "\r" in script.text:
        cause = "bash treats this file's carriage returns as ordinary characters."
        yield Finding("warning", (), cause, "Save it with LF line endings."), top
    if script.encoding not in ("utf-8", "latin-1") or script.text.startswith("\ufeff"):
        yield Finding("warning", (), "bash misreads this file's encoding.", "Save it as plain UTF-8."), top
    for mark in script.trace.unread:
        cause = "This line runs code that dsbatch cannot read."
        yield Finding("note", (), cause, "The check assumes that it changes no variable."), mark
    for mark in script.trace.unparsed:
        cause = "From here on the script cannot be read as bash."
        yield Finding("warning", (), cause, "Try `bash -n` on it."), mark
    for mark in script.trace.exits:
        cause = "With these values the script exits here."
        yield Finding("warning", (), cause, "The check continues as if it did not."), mark
    yield from _unknown_words(script)
    yield from _stray_flags(script)


def _unknown_words(script: LaunchScript) -> Iterator[Placed]:
    for mark in script.unknown_words:
        assert mark.gap
        cause = f"More flags may be given here: {mark.gap.why}."
        fix = f" Give them with --env {mark.gap.name}=…" if mark.gap.name.isidentifier() else ""
        if script.is_opaque(mark):
            yield Finding("warning", (), cause, f"Checks that depend on absent flags are skipped.{fix}"), mark
        else:
            yield Finding("note", (), cause, f"The check assumes that there are none.{fix}"), mark


def _stray_flags(script: LaunchScript) -> Iterator[Placed]:
    for call in script.stray_flag_lines:
        name = call.words[0].chars.strip()[:60]
        flags = {word.chars.strip(" -").partition("=")[0].replace("_", "-") for word in call.words}
        cause = f"bash runs {name} as a command, so the job gets neither this flag nor those after it."
        fix = "Above it, look for a comment, a missing backslash, or a space after one."
        yield Finding("error" if flags & {*script.size_flags} else "warning", (), cause, fix), call.mark

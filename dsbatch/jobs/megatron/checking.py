"""Check that Megatron accepts the flags that a launch script passes to it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from dsbatch.batch import SizeError, Sizes
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.megatron import advice, rules
from dsbatch.jobs.megatron.arguments import GPUS, MICRO, NUMBERS, PP, TP, Arguments, UnknownError
from dsbatch.jobs.megatron.embedded import config_findings, configs_of
from dsbatch.jobs.megatron.script import Script
from dsbatch.jobs.shell.text import Mark, Text
from dsbatch.jobs.sizes import SIZE_NAMES

Placed = tuple[Finding, Mark]
_MAX_FINDINGS = 200


@dataclass(frozen=True)
class ScriptVerdict:
    script: Script
    arguments: Arguments
    """The script's flags, overridden by the sizes on dsbatch's command line."""
    sizes: Sizes | None
    findings: list[Placed]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding, _ in self.findings if finding.level == "error"]

    @property
    def unknowns(self) -> list[str]:
        return [flag for flag in NUMBERS if self.arguments.values.get(flag, ()) is None]


def given_by(layout: Layout, arguments: Arguments) -> dict[str, int]:
    sizes = {GPUS: layout.gpus, TP: layout.tp, PP: layout.pp, arguments.cp_flag: layout.cp}
    return {flag: size for flag, size in sizes.items() if size}


def check_script(script: Script, layout: Layout) -> ScriptVerdict:
    given = given_by(layout, script.arguments)
    arguments, sizes = script.arguments.changed(given), None
    with suppress(UnknownError, SizeError):
        sizes = rules.sizes_of(arguments)
    found = rules.applied((*rules.LAYOUT_RULES, *advice.FORM_RULES), arguments)
    found += [] if script.is_wrapped else rules.applied(advice.SPEED_RULES, arguments)
    found += _overridden(script, given)
    placed = [(finding, mark_of(script, finding.path[0])) for finding in found]
    placed += [*_unknowns(script, arguments), *_shell_findings(script), *config_findings(script, arguments)]
    unique = {(finding, mark.file, mark.line): (finding, mark) for finding, mark in placed}
    kept = _shortened(list(unique.values()))
    return ScriptVerdict(script, arguments, sizes, sorted(kept, key=lambda pair: pair[1][:2]))


def _shortened(findings: list[Placed]) -> list[Placed]:
    if len(findings) <= _MAX_FINDINGS:
        return findings
    ranked = sorted(findings, key=lambda pair: ("error", "warning", "note").index(pair[0].level))
    cause = f"Only the {_MAX_FINDINGS} most serious of {len(findings):,} findings are shown."
    note = Finding("note", (), cause, "Fix these, and check the script again.")
    return [*ranked[:_MAX_FINDINGS], (note, ranked[_MAX_FINDINGS][1])]


def mark_of(script: Script, name: str) -> Mark:
    """The position where the flag's value is defined, or that of the launch if there is none."""
    flag = script.flags.get(name)
    marks = (flag.mark, flag.name.marks[0]) if flag else ()
    return next((mark for mark in marks if mark.line), script.launches[0].mark)


def why_unknown(script: Script, name: str) -> tuple[str, str]:
    """Explain why a flag's value is unknown. Returns the cause and the fix."""
    mark = script.flags[name].gap if name in script.flags else next(iter(script.unknown_words), None)
    gap = mark.gap if mark else None
    subject = "The number of GPUs" if name == GPUS else f"--{name}"
    fixes = (
        ["--gpus"]
        if name == GPUS
        else [f"--env {gap.name}=VALUE"]
        if gap and gap.name not in ("", "@")
        else []
    )
    why = gap.why if gap and name in script.flags else "the script does not give it"
    return f"{subject} is unknown: {why}.", f"Give {fixes[0]}." if fixes else "Write it as a number."


def _overridden(script: Script, given: dict[str, int]) -> Iterator[Finding]:
    for flag, size in given.items():
        with suppress(UnknownError):
            if (own := script.arguments.number(flag, 1)) != size:
                subject = (
                    f"The script launches {own} ranks" if flag == GPUS else f"--{flag} is {own} in the script"
                )
                yield Finding(
                    "warning",
                    (flag,),
                    f"{subject}, but the sizes are checked for {size}.",
                    "Make them agree.",
                )


def _unknowns(script: Script, arguments: Arguments) -> Iterator[Placed]:
    for flag in NUMBERS:
        if arguments.values.get(flag, ()) is None:
            yield Finding("warning", (flag,), *why_unknown(script, flag)), mark_of(script, flag)
    for config in configs_of(script):
        for key in SIZE_NAMES:
            for mark in (config.value(key) or Text()).gaps[:1]:
                cause = f"The JSON's {key} is unknown: {mark.gap and mark.gap.why}."
                yield Finding("warning", (key,), cause, "It must agree with the flags."), config.mark((key,))
    if MICRO not in arguments.values:
        is_error = not script.unknown_words and not script.is_wrapped
        cause = f"The launch has no --{MICRO}{'' if is_error else ' that dsbatch can find'}."
        yield (
            Finding("error" if is_error else "warning", (MICRO,), cause, "Megatron needs it."),
            mark_of(script, MICRO),
        )
    for mark in script.unknown_words:
        assert mark.gap
        cause = f"More flags may be given here: {mark.gap.why}."
        fix = f"Give them with --env {mark.gap.name}=…" if mark.gap.name.isidentifier() else ""
        if script.is_opaque(mark):
            yield (
                Finding(
                    "warning", (), cause, f"Checks that depend on absent flags are skipped. {fix}".strip()
                ),
                mark,
            )
        else:
            yield Finding("note", (), cause, f"The check assumes that there are none. {fix}".strip()), mark


def _shell_findings(script: Script) -> Iterator[Placed]:
    trace, top = script.trace, Mark(script.name, 1)
    if "\r" in script.text:
        yield (
            Finding(
                "warning",
                (),
                "bash treats this file's carriage returns as ordinary characters.",
                "Save it with LF line endings.",
            ),
            top,
        )
    if script.encoding not in ("utf-8", "latin-1") or script.text.startswith("\ufeff"):
        yield Finding("warning", (), "bash misreads this file's encoding.", "Save it as plain UTF-8."), top
    for mark in trace.unread:
        yield (
            Finding(
                "note",
                (),
                "This line runs code that dsbatch cannot read.",
                "The check assumes that it changes no variable.",
            ),
            mark,
        )
    for mark in trace.unparsed:
        yield (
            Finding("warning", (), "From here on the script cannot be read as bash.", "Try `bash -n` on it."),
            mark,
        )
    for mark in trace.exits:
        yield (
            Finding(
                "warning",
                (),
                "With these values the script exits here.",
                "The check continues as if it did not.",
            ),
            mark,
        )
    for call in script.stray_flag_lines:
        name = call.words[0].chars.strip()[:60]
        has_size = any(word.chars.strip(" -").partition("=")[0] in NUMBERS for word in call.words)
        cause = f"bash runs {name} as a command, so Megatron gets neither this flag nor those after it."
        fix = "Above it, look for a comment, a missing backslash, or a space after one."
        yield Finding("error" if has_size else "warning", (), cause, fix), call.mark
    for name, flag in script.flags.items():
        if name in NUMBERS and re.fullmatch(r"--\w*_[\w-]*", flag.name.chars) and not script.is_wrapped:
            yield (
                Finding("error", (name,), f"Megatron does not know {flag.name.chars}.", f"Write --{name}."),
                flag.name.marks[0],
            )

"""Check that Megatron accepts the flags that a launch script passes to it."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from dsbatch.batch import SizeError, Sizes
from dsbatch.jobs.findings import GPUS, Finding, Placed, in_order
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.megatron import advice, rules
from dsbatch.jobs.megatron.arguments import MICRO, NUMBERS, PP, TP, Arguments
from dsbatch.jobs.megatron.embedded import config_findings
from dsbatch.jobs.megatron.script import Script
from dsbatch.jobs.scripts.checking import shell_findings
from dsbatch.jobs.scripts.embedded import configs_of
from dsbatch.jobs.shell.text import Text
from dsbatch.jobs.sizes import SIZE_NAMES
from dsbatch.jobs.values import UnknownError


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
    placed = [(finding, script.mark_of(finding.path[0])) for finding in found]
    placed += [*_unknowns(script, arguments), *shell_findings(script), *_misspelt_flags(script)]
    return ScriptVerdict(script, arguments, sizes, in_order([*placed, *config_findings(script, arguments)]))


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
            yield Finding("warning", (flag,), *script.why_unknown(flag)), script.mark_of(flag)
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
            script.mark_of(MICRO),
        )


def _misspelt_flags(script: Script) -> Iterator[Placed]:
    for name, flag in script.flags.items():
        if name in NUMBERS and re.fullmatch(r"--\w*_[\w-]*", flag.name.chars) and not script.is_wrapped:
            yield (
                Finding("error", (name,), f"Megatron does not know {flag.name.chars}.", f"Write --{name}."),
                flag.name.marks[0],
            )

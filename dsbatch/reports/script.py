"""The outcome of checking a Megatron script."""

from typing import Any

from dsbatch.jobs.findings import GPUS
from dsbatch.jobs.megatron.arguments import NUMBERS
from dsbatch.jobs.megatron.checking import ScriptVerdict
from dsbatch.jobs.values import size_of
from dsbatch.reports.verdict import finding_as_dict, print_finding
from dsbatch.terminal import one_line_of, say
from dsbatch.units import counted


def print_script_verdict(verdict: ScriptVerdict) -> None:
    script, arguments = verdict.script, verdict.arguments
    for finding, mark in verdict.findings:
        print_finding(mark.file, mark.line, finding)
    defaults = [
        f"{name} {each['value']} (line {each['line']}, ${each['variable']})"
        for name, each in _values(verdict).items()
        if each["state"] == "default"
    ]
    if defaults:
        say(one_line_of(f"{script.name}: defaults that the environment may override: {', '.join(defaults)}"))
    if verdict.errors:
        return
    is_fully_known = verdict.sizes and not verdict.unknowns and not arguments.is_open
    line = (
        f"{script.name}: {'ok' if is_fully_known else 'no error in the known values'} for {_dialect(verdict)}"
    )
    if verdict.sizes:
        gpus, *splits = arguments.parallel.items()
        divisors = "".join(f" / {name.upper()} {size}" for name, size in splits if size > 1)
        line += f", {verdict.sizes} ({counted(gpus[1], 'GPU')}{divisors})"
    say(one_line_of(line), "green" if is_fully_known else "yellow")


def script_verdict_as_dict(verdict: ScriptVerdict) -> dict[str, Any]:
    return {
        "file": verdict.script.name,
        "ok": not verdict.errors,
        "megatron": _dialect(verdict),
        "sizes": verdict.sizes.as_dict() if verdict.sizes else None,
        "values": _values(verdict),
        "findings": [
            {**finding_as_dict(each, mark.line), "file": mark.file} for each, mark in verdict.findings
        ],
    }


def _dialect(verdict: ScriptVerdict) -> str:
    return "Megatron-DeepSpeed" if verdict.arguments.is_deepspeed else verdict.arguments.fork.name


def _values(verdict: ScriptVerdict) -> dict[str, dict[str, Any]]:
    script, found = verdict.script, {}
    for name in NUMBERS:
        if name in verdict.arguments.values or name in verdict.unknowns:
            words = verdict.arguments.values.get(name)
            flag = script.flags.get(script.fork.own_names.get(name, name))
            is_own = flag and script.arguments.values.get(name) == words
            variable = flag.value.default if flag and is_own else ""
            found[name if name == GPUS else f"--{name}"] = {
                "value": size_of(words[0]) if words else None,
                "state": "unknown" if words is None else "default" if variable else "known",
                "line": script.mark_of(name).line if is_own else None,
                "variable": variable or None,
            }
    return found

"""The outcome of checking one file, in the `file:line: level: message` format that editors can parse."""

from collections.abc import Sequence
from typing import Any

from dsbatch.jobs.checking import Verdict
from dsbatch.jobs.document import dotted
from dsbatch.jobs.findings import Finding, Placed
from dsbatch.jobs.shell.text import Mark
from dsbatch.terminal import one_line_of, say
from dsbatch.units import counted

_STYLES = {"error": "red", "warning": "yellow", "note": ""}
_SPLITS = {"pp": "stages", "tp": "tensor-parallel", "cp": "sequence-parallel"}


def print_finding(file: str, line: int, finding: Finding) -> None:
    say(one_line_of(f"{file}:{line}: {finding.level}: {finding.message}"), _STYLES[finding.level])


def finding_as_dict(finding: Finding, line: int) -> dict[str, Any]:
    return {
        "level": finding.level,
        "line": line,
        "key": dotted(finding.path),
        "message": finding.cause,
        "fix": finding.fix,
        "nearest": [sizes.as_dict() for sizes in finding.nearest],
        "offers": [dict(offer) for offer in finding.offers],
    }


def placed_as_dict(finding: Finding, mark: Mark) -> dict[str, Any]:
    return {**finding_as_dict(finding, mark.line), "file": mark.file}


def print_verdict(verdict: Verdict, errors_elsewhere: Sequence[Placed] = ()) -> None:
    document = verdict.document
    for finding, mark in errors_elsewhere:
        print_finding(mark.file, mark.line, finding)
    for finding in verdict.findings:
        print_finding(document.name, document.line(finding.path), finding)
    if not verdict.errors and not errors_elsewhere:
        say(one_line_of(f"{document.name}: ok, {_sizes(verdict)}"), "green")


def verdict_as_dict(verdict: Verdict, errors_elsewhere: Sequence[Placed] = ()) -> dict[str, Any]:
    findings = [placed_as_dict(*each) for each in errors_elsewhere]
    findings += (finding_as_dict(each, verdict.document.line(each.path)) for each in verdict.findings)
    sizes = verdict.sizes.as_dict() if verdict.sizes else None
    is_ok = not verdict.errors and not errors_elsewhere
    return {"file": verdict.document.name, "ok": is_ok, "sizes": sizes, "findings": findings}


def _sizes(verdict: Verdict) -> str:
    if verdict.layout.gpus is None:
        return "but without --gpus the sizes are not checked against a world size"
    if verdict.sizes is None:
        return "and the sizes come from the Trainer's flags"
    splits = verdict.layout.splits(verdict.document.data)
    divisors = "".join(f" / {size} {_SPLITS[name]}" for name, size in splits.items() if size > 1)
    return (
        f"{verdict.sizes} ({counted(verdict.layout.gpus, 'GPU')}{divisors})"
        if divisors
        else str(verdict.sizes)
    )

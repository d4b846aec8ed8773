"""The outcome of checking one file, in the `file:line: level: message` format that editors can parse."""

from typing import Any

from dsbatch.job_files.findings import Finding
from dsbatch.job_files.job_file import JobVerdict
from dsbatch.job_files.syntax.document import dotted
from dsbatch.terminal import one_line_of, say

_STYLES = {"error": "red", "warning": "yellow", "note": ""}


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


def print_verdict(verdict: JobVerdict) -> None:
    job = verdict.job
    for finding, mark in verdict.findings:
        print_finding(mark.file or job.name, mark.line, finding)
    defaults = [
        f"{flag} {value['value']} (line {value['line']}, ${value['variable']})"
        for flag, value in job.json_fields(verdict.layout, None).get("values", {}).items()
        if value["state"] == "default"
    ]
    if defaults:
        say(one_line_of(f"{job.name}: defaults that the environment may override: {', '.join(defaults)}"))
    if not verdict.errors:
        summary, is_complete = job.summary(verdict.layout, verdict.sizes)
        say(one_line_of(f"{job.name}: {summary}"), "green" if is_complete else "yellow")


def verdict_as_dict(verdict: JobVerdict) -> dict[str, Any]:
    fields = verdict.job.json_fields(verdict.layout, verdict.sizes.as_dict() if verdict.sizes else None)
    findings = [
        finding_as_dict(finding, mark.line) | ({"file": mark.file} if mark.file else {})
        for finding, mark in verdict.findings
    ]
    return {"file": verdict.job.name, "ok": not verdict.errors, **fields, "findings": findings}

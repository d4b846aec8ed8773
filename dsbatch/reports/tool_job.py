"""The outcome of checking the job of a tool such as LLaMA-Factory."""

from typing import Any

from dsbatch.jobs.document import Document
from dsbatch.jobs.kinds.checking import JobVerdict
from dsbatch.reports.verdict import placed_as_dict, print_finding
from dsbatch.terminal import one_line_of, say
from dsbatch.units import counted


def print_job_verdict(verdict: JobVerdict) -> None:
    job, options = verdict.job, verdict.options
    for finding, mark in verdict.findings:
        print_finding(mark.file, mark.line, finding)
    if verdict.errors:
        return
    is_complete = verdict.sizes and not options.is_open
    line = f"{job.name}: {'ok' if is_complete else 'no error in the known values'} for {job.tool.name}"
    if verdict.sizes and options.gpus:
        splits = "".join(
            f" / {name.upper()} {size}" for name, size in job.tool.splits(options).items() if size > 1
        )
        line += f", {verdict.sizes} ({counted(options.gpus, 'GPU')}{splits})"
    elif not options.gpus and isinstance(job.source, Document):
        line += ", but without --gpus the sizes are not checked against a world size"
    say(one_line_of(line), "green" if is_complete else "yellow")


def job_verdict_as_dict(verdict: JobVerdict) -> dict[str, Any]:
    return {
        "file": verdict.job.name,
        "ok": not verdict.errors,
        "tool": verdict.job.tool.name,
        "sizes": verdict.sizes.as_dict() if verdict.sizes else None,
        "findings": [placed_as_dict(*each) for each in verdict.findings],
    }

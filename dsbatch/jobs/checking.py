"""Will DeepSpeed accept this config on these GPUs, and run it with the sizes that its author meant?"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from dsbatch.batch import SizeError, Sizes
from dsbatch.jobs.budget import Budget, BudgetError
from dsbatch.jobs.document import Document, lookup
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.schema import schema_findings
from dsbatch.jobs.sizes import SIZE_NAMES, Layout, count, launched_sizes
from dsbatch.units import counted


@dataclass(frozen=True)
class Verdict:
    sizes: Sizes | None
    """What DeepSpeed would run with, where that is known."""
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]


def check(document: Document, layout: Layout) -> Verdict:
    config = document.data
    findings = content_findings(document)
    findings += _layout_findings(config, layout)
    sizes = None
    if not any(finding.level == "error" and finding.path[0] in SIZE_NAMES for finding in findings):
        try:
            sizes = launched_sizes(config, layout)
        except SizeError as error:
            path = tuple(key for key in SIZE_NAMES if key in config)[:1]
            findings.append(Finding("error", path, error.cause, error.fix, nearest=error.nearest))
    return Verdict(sizes, findings)


def content_findings(document: Document) -> list[Finding]:
    """What is wrong on any number of GPUs."""
    config = document.data
    findings = list(schema_findings(config))
    for path, hidden in document.duplicates:
        cause = f"{'.'.join(path)} is given twice, first on line {document.line_at(hidden.key)}."
        findings.append(Finding("error", path, cause, "DeepSpeed refuses that: keep one."))
    if lookup(config, "fp16", "enabled") is True and lookup(config, "bf16", "enabled") is True:
        findings.append(Finding("error", ("bf16",), "fp16 and bf16 are both enabled.", "Turn one off."))
    if not any(finding.path[0] == "dsbatch" for finding in findings):
        findings += _job_findings(config.get("dsbatch", {}))
    return findings


def _job_findings(section: dict[str, Any]) -> Iterator[Finding]:
    cuts, stages = section.get("cuts"), section.get("stages", 1)
    if cuts is not None and len(cuts) != stages - 1:
        cause = f"dsbatch.cuts has {counted(len(cuts), 'cut')}, and dsbatch.stages is {stages}."
        yield Finding("error", ("dsbatch", "cuts"), cause, f'Give {stages - 1}, or leave "cuts" out.')
    if cuts and any(earlier >= later for earlier, later in pairwise(cuts)):
        yield Finding("error", ("dsbatch", "cuts"), "dsbatch.cuts do not rise.", "List each once, in order.")
    if (budget := lookup(section, "monitor", "memory_budget")) is not None:
        try:
            Budget.parse(budget)
        except BudgetError as error:
            cause, _, fix = str(error).rpartition(". ")
            yield Finding("error", ("dsbatch", "monitor", "memory_budget"), f"{cause}.", fix)


def _layout_findings(config: dict[str, Any], layout: Layout) -> Iterator[Finding]:
    stages = layout.resolved(config)["pp"]
    zero = count(lookup(config, "zero_optimization", "stage")) or 0
    if stages > 1 and zero > 1:
        cause = f"ZeRO stage {zero} cannot run on a pipeline of {stages} stages."
        yield Finding(
            "error", ("zero_optimization", "stage"), cause, "Use ZeRO stage 0 or 1, or no pipeline."
        )

"""Check that DeepSpeed accepts a config on a number of GPUs, and runs it with the intended sizes."""

import math
from dataclasses import dataclass, replace
from typing import Any

from dsbatch.batch import SizeError, Sizes, data_parallel, divisors, solve
from dsbatch.jobs import accelerate, rules, saved_form
from dsbatch.jobs.document import Document, dotted
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.layout import PARALLEL_KEYS, Layout, has_auto_stages, stated_parallel_sizes
from dsbatch.jobs.schema import validate
from dsbatch.jobs.sizes import (
    SIZE_NAMES,
    check_has_a_size,
    first_size_key,
    is_left_to_auto,
    stage_choices,
    stated_sizes,
)
from dsbatch.jobs.spelling import spelling_findings
from dsbatch.jobs.trainer import TrainerFlags, auto_findings, auto_paths, flag_findings
from dsbatch.units import counted


@dataclass(frozen=True)
class Verdict:
    document: Document
    """The DeepSpeed config that the findings' paths point into."""
    layout: Layout
    sizes: Sizes | None
    """The sizes that DeepSpeed would run with, or None if they cannot be determined."""
    findings: list[Finding]

    @property
    def errors(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "error"]


def check(file: Document, layout: Layout, flags: TrainerFlags | None = None) -> Verdict:
    document = accelerate.deepspeed_part(file)
    layout = replace(layout, gpus=layout.gpus or accelerate.processes(file))
    config, findings = check_content(document)
    if has_auto_stages(config) and layout.gpus and not layout.pp:
        layout = replace(layout, pp=min(stage_choices(config, layout.gpus), default=None))
    findings += rules.layout_findings(config, layout)

    sizes = None
    if not any(finding.level == "error" and finding.path[0] in SIZE_NAMES for finding in findings):
        try:
            sizes = _sizes(config, layout, flags)
        except SizeError as error:
            findings.append(_size_finding(config, layout, error))
        if sizes and flags:
            findings += flag_findings(config, flags, sizes.data_parallel)
    if sizes:
        findings += rules.bubble_findings(config, sizes, layout.splits(config)["pp"])
        findings += rules.group_findings(config, sizes)
    findings += spelling_findings(document, sizes)
    findings += auto_findings(config)
    findings += accelerate.accelerate_findings(file)
    findings += saved_form.form_findings(
        document, is_for_trainer=bool(flags or auto_paths(config)), is_embedded=document is not file
    )
    return Verdict(document, layout, sizes, sorted(findings, key=lambda finding: document.line(finding.path)))


def check_content(document: Document) -> tuple[dict[str, Any], list[Finding]]:
    """The config after DeepSpeed's type conversions, and the findings that hold at any world size."""
    config, findings = validate(document.data)
    faulty = {finding.path for finding in findings}
    if not any(path[0] == "dsbatch" for path in faulty):
        findings += rules.job_findings(config)
    findings += (each for each in saved_form.placeholder_findings(document) if each.path not in faulty)
    findings += saved_form.duplicate_findings(document)
    findings += rules.precision_findings(config)
    findings += rules.fp16_findings(config)
    findings += rules.optimizer_findings(config)
    findings += rules.zero_findings(config)
    return config, findings


def _sizes(config: dict[str, Any], layout: Layout, flags: TrainerFlags | None) -> Sizes | None:
    stated = stated_sizes(config)
    if not flags:
        check_has_a_size(config)
    if layout.gpus is None:
        if "global_batch" in stated:
            _check_on_any_gpus(stated)
        return None
    parallel = layout.resolved(config)
    ranks = data_parallel(**parallel)
    if flags:
        return Sizes(flags.micro_batch, flags.accumulation, ranks)
    sizes = solve(**parallel, **stated) if stated else None
    return None if is_left_to_auto(config, stated) else sizes


def _check_on_any_gpus(stated: dict[str, int]) -> None:
    per_rank = stated.get("micro_batch", 1) * stated.get("accumulation", 1)
    if stated["global_batch"] % per_rank:
        raise SizeError(
            f"Global batch {stated['global_batch']} is not a multiple of the per-rank batch, {per_rank}, "
            "so no number of GPUs can work.",
            "Give --gpus to see the nearest valid sizes.",
        )


def fewer_stages_fix(stages: int, gpus: int) -> str:
    fitting = max(count for count in divisors(gpus) if count < stages)
    return f"To run on {counted(gpus, 'GPU')}, add --set dsbatch.stages={fitting}."


def _size_finding(config: dict[str, Any], layout: Layout, error: SizeError) -> Finding:
    fix = error.fix
    splits = [
        pair for name in PARALLEL_KEYS for pair in stated_parallel_sizes(config, name).items() if pair[1] > 1
    ]
    if splits and layout.gpus and layout.gpus % math.prod(layout.splits(config).values()):
        path, size = splits[0]
        fix += f" The file sets it in {dotted(path)}."
        if path == ("dsbatch", "stages"):
            fix += f" {fewer_stages_fix(size, layout.gpus)}"
        return Finding("error", path, error.cause, fix)
    if layout.gpus == 1 and error.fitting_gpus:
        fix += f" If you launched {error.fitting_gpus} but the world size is 1, the launcher is at fault."
    return Finding("error", first_size_key(config), error.cause, fix, error.nearest)

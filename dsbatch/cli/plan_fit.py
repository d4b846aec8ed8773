"""`dsbatch plan` for a Hugging Face job."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import NoReturn

from typer import Exit

from dsbatch.cli.fit import progress
from dsbatch.cli.options import print_json
from dsbatch.cli.report import show
from dsbatch.errors import DsbatchError
from dsbatch.fit.hugging_face.best import BestJob, trainer_flags
from dsbatch.fit.hugging_face.choices import Fit
from dsbatch.fit.hugging_face.confirmation import confirmed, one_device
from dsbatch.fit.hugging_face.estimate import Estimator
from dsbatch.fit.hugging_face.job import FitJob
from dsbatch.fit.hugging_face.record import KIND
from dsbatch.job_files.syntax.document import Document
from dsbatch.job_files.tools.job import ToolJob
from dsbatch.launching.devices import Device
from dsbatch.records.candidates import write_candidates
from dsbatch.records.names import BEST_CONFIG_FILE, best_name
from dsbatch.records.ownership import OutputDirectory
from dsbatch.reports.fit import FitReport
from dsbatch.reports.resize import print_warnings
from dsbatch.terminal import say


def plan_fit(
    job: FitJob,
    budget: int,
    micro_batches: Sequence[int],
    confirm: int,
    device: Device,
    output: OutputDirectory | None,
    *,
    as_json: bool,
) -> NoReturn:
    placement = one_device(device) if confirm else None
    estimator = Estimator(job, budget, progress)
    fit = _estimate(estimator, micro_batches)
    if placement:
        fit = confirmed(fit, estimator, confirm, placement, progress)
    report = FitReport(output.path if output else Path(), fit)
    if not as_json:
        show(report)
    path, warnings = _write(job, fit, output) if output else (None, [])
    flags = fit.recommended and isinstance(job.source, Document) and trainer_flags(fit.recommended)
    if as_json:
        print_json({**report.as_dict(), "best": path and str(path), "warnings": warnings})
    elif fit.recommended:
        print_warnings(warnings, stderr=False)
        if path or not output:
            say(f"Wrote {path}." if path else "Add -o DIR to get your file with these sizes and settings.")
        if flags:
            say(f"With the Hugging Face Trainer, pass {flags}", "bold")
    raise Exit(0 if fit.recommended else 1)


def _estimate(estimator: Estimator, micro_batches: Sequence[int]) -> Fit:
    """A contrastive job keeps its micro-batch, unless the user lists others."""
    source, own = estimator.job.source, estimator.job.sizes.micro_batch
    if micro_batches or not isinstance(source, ToolJob) or not (negatives := source.negatives):
        return estimator.estimate(micro_batches)
    fit = estimator.estimate([own])
    note = f"{negatives.explanation} So only micro-batch {own} is tried, as any other would change its loss."
    candidates = [candidate for candidate in fit.candidates if candidate.micro_batch == own]
    return Fit(replace(fit.summary, notes=[*fit.summary.notes, note]), candidates).with_front()


def _write(job: FitJob, fit: Fit, output: OutputDirectory) -> tuple[Path | None, list[str]]:
    write_candidates(output.path, fit.candidates, {"kind": KIND, **asdict(fit.summary)})
    name = best_name(job.source.name)
    for each in (name, BEST_CONFIG_FILE):
        output.remove(each)
    if not fit.recommended:
        return None, []
    try:
        return output.path / name, BestJob(job, fit.recommended, output).write()
    except DsbatchError as error:
        output.remove(BEST_CONFIG_FILE)
        return None, [f"{name} is not written, so make the changes by hand. {error}"]

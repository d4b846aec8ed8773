"""What `check`, `generate` and `plan` ask of the memory estimate."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from dsbatch.errors import DsbatchError
from dsbatch.fit.hugging_face.best import BestJob
from dsbatch.fit.hugging_face.choices import Fit, is_safe
from dsbatch.fit.hugging_face.confirmation import confirmed, one_device
from dsbatch.fit.hugging_face.estimate import Estimator
from dsbatch.fit.hugging_face.job import FitJob, fit_job
from dsbatch.fit.hugging_face.record import KIND
from dsbatch.fit.hugging_face.verdict import OTHER_SETTINGS, evaluation_verdict, verdict
from dsbatch.fit.hugging_face.workload import Given
from dsbatch.job_files.config_file import ConfigFile
from dsbatch.job_files.job_file import JobFile, Resized, ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.tools.job import ToolJob
from dsbatch.job_files.tools.tool_file import ToolFile
from dsbatch.launching.devices import Device
from dsbatch.records.candidates import write_candidates
from dsbatch.records.names import BEST_CONFIG_FILE, best_name
from dsbatch.records.ownership import OutputDirectory
from dsbatch.terminal import progress
from dsbatch.units import format_bytes


def own_estimate(file: JobFile, layout: Layout, given: Given, budget: int) -> Fit:
    """The estimate for the job's own settings alone."""
    if isinstance(file, ConfigFile):
        job = fit_job(file.source, layout, given, file.flags)
    else:
        assert isinstance(file, ToolFile)
        job = fit_job(file.job, layout, given)
    return Estimator(job, budget, progress).estimate(has_alternatives=False)


def resize_to_fit(
    resize: Callable[[ResizeRequest], Resized], request: ResizeRequest, given: Given, budget: int
) -> tuple[Resized, list[str]]:
    """The job at the largest micro-batch that fits, and notes. A given micro-batch only gets a warning."""
    resized = resize(request)
    fit = own_estimate(resized.job, request.layout, given, budget)
    notes = list(fit.summary.notes)
    warnings = list(fit.summary.caveats)
    if request.sizes.keys() & {"micro_batch", "accumulation"}:
        (notes if fit.fits else warnings).insert(0, verdict(fit))
    else:
        most = request.sizes.get("max_micro_batch", resized.sizes.per_rank)
        safe = filter(is_safe, fit.ordered)
        if not (best := next((choice for choice in safe if choice.micro_batch <= most), None)):
            fix = "Choose one with --micro-batch." if fit.summary.largest_micro_batch else OTHER_SETTINGS
            lead = "No micro-batch is known to fit, so nothing is written."
            raise DsbatchError(" ".join([lead, verdict(fit), *warnings, fix]))
        sizes = {"global_batch": resized.sizes.global_batch, "max_micro_batch": best.micro_batch}
        resized = resize(replace(request, sizes=sizes))
        need = f"{format_bytes(best.highest_peak_bytes)} of {format_bytes(budget)}"
        if (evaluation := fit.summary.evaluation) and evaluation.batch > evaluation.largest_batch:
            warnings.insert(0, f"The job's evaluation does not fit.{evaluation_verdict(fit)}")
        notes.insert(0, f"Micro-batch {best.micro_batch} fits: it needs an estimated {need}.")
    return replace(resized, warnings=resized.warnings + warnings), notes


def plan_fit(job: FitJob, budget: int, micro_batches: Sequence[int], confirm: int, device: Device) -> Fit:
    """Estimate the job with every setting, and measure the first `confirm` candidates."""
    placement = one_device(device) if confirm else None
    estimator = Estimator(job, budget, progress)
    # A contrastive job keeps its micro-batch, unless the user lists others.
    if not micro_batches and isinstance(job.source, ToolJob) and (negatives := job.source.negatives):
        size = job.sizes.micro_batch
        fit = estimator.estimate([size])
        note = f"So only micro-batch {size} is tried, as any other would change its loss."
        summary = replace(fit.summary, notes=[*fit.summary.notes, f"{negatives.explanation} {note}"])
        candidates = [candidate for candidate in fit.candidates if candidate.micro_batch == size]
        fit = Fit(summary, candidates).with_front()
    else:
        fit = estimator.estimate(micro_batches)
    return confirmed(fit, estimator, confirm, placement, progress) if placement else fit


def write_fit(job: FitJob, fit: Fit, output: OutputDirectory) -> tuple[Path | None, list[str]]:
    """Write the records and the recommended job. Returns the path of that job, if any, and warnings."""
    write_candidates(output.path, fit.candidates, {"kind": KIND, **asdict(fit.summary)})
    name = best_name(job.source.name)
    output.remove(name)
    output.remove(BEST_CONFIG_FILE)
    if not fit.recommended:
        return None, []
    try:
        return output.path / name, BestJob(job, fit.recommended, output, fit.smaller_eval_batch).write()
    except DsbatchError as error:
        output.remove(BEST_CONFIG_FILE)
        return None, [f"{name} is not written, so make the changes by hand. {error}"]

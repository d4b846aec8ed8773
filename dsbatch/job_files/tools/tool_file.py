"""A tool's job as a `JobFile`. New sizes are written under that tool's own keys."""

import shlex
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from dsbatch.batch import SizeError, Sizes
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.findings import GPUS, Placed, Setting, located
from dsbatch.job_files.job_file import Changes, JobFile, Resized, ResizeRequest, check, summary_for
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.negatives import Negatives
from dsbatch.job_files.resizing import per_gpu_warning, world_size_error
from dsbatch.job_files.sizes import SIZE_NAMES, size_keys, stated_sizes
from dsbatch.job_files.syntax.document import Document, KeyPath
from dsbatch.job_files.syntax.editing import check_not_interpolated, with_values
from dsbatch.job_files.syntax.values import UnknownError
from dsbatch.job_files.tools.checking import given_by, job_findings, size_findings, why_unknown
from dsbatch.job_files.tools.job import ToolJob, job_of_document
from dsbatch.job_files.tools.options import ACCELERATE, DEEPSPEED, Options
from dsbatch.units import counted


class ToolFile(JobFile):
    def __init__(self, job: ToolJob) -> None:
        super().__init__(job.source)
        self.job = job
        self.tool = job.tool

    def options(self, layout: Layout, from_gpus: int | None = None) -> Options:
        """The job's options, overridden by the sizes on dsbatch's command line."""
        layout = replace(layout, gpus=layout.gpus or from_gpus)
        return self.job.options.changed(given_by(self.job, layout))

    def sizes(self, layout: Layout) -> Sizes:
        return self.tool.sizes(self.options(layout))

    def findings(self, layout: Layout) -> list[Placed]:
        return job_findings(self.job, given_by(self.job, layout))

    def summary(self, layout: Layout, sizes: Sizes | None) -> tuple[str, bool]:
        options = self.options(layout)
        is_complete = bool(sizes) and not options.is_open
        parallel = self.parallel_sizes(ResizeRequest(layout)) if sizes else {}
        text = summary_for(self.tool.name, sizes, parallel, is_complete=is_complete)
        if not options.gpus and isinstance(self.source, Document):
            text += ", but without --gpus the sizes are not checked against a world size"
        return text, is_complete

    def json_fields(self, layout: Layout, sizes: dict[str, int] | None) -> dict[str, Any]:
        return {"tool": self.tool.name, "sizes": sizes}

    def inputs(self) -> Collection[str]:
        return self.job.inputs

    def negatives(self) -> Negatives | None:
        return self.job.negatives

    def learning_rate(self) -> float | None:
        options = self.job.options
        with suppress(TypeError, ValueError):
            return float(options.value(options.first("learning_rate", "optimizer.params.lr", "adam.lr")))
        return None

    def sizes_before(self, request: ResizeRequest) -> dict[str, int]:
        self._new_options(request).size(GPUS)  # An unknown world size is reported before any other value.
        return _sizes_before(self.job, self._old_options(request), request.sizes)

    def parallel_sizes(self, request: ResizeRequest) -> dict[str, int]:
        options = self._new_options(request)
        return {GPUS: options.size(GPUS), **self.tool.splits(options)}

    def allows(self, request: ResizeRequest, sizes: Sizes) -> bool:
        try:
            changes = self.changes_for(request, sizes)
        except SizeError:
            return False
        findings = size_findings(self.tool, self._new_options(request).changed(changes))
        # The DeepSpeed config is not compared yet, as its sizes may be edited too.
        return not any(finding.level == "error" and finding.path[0] != DEEPSPEED for finding in findings)

    def changes_for(self, request: ResizeRequest, sizes: Sizes) -> Changes:
        options = self._new_options(request)
        changes = self.tool.batch_changes(options, sizes)
        return changes | self.tool.dependent_changes(self._old_options(request), options.changed(changes))

    def edited(self, request: ResizeRequest, sizes: Sizes, changes: Changes) -> tuple["ToolFile", list[str]]:
        job = self.job
        batch_keys = {key for keys in self.tool.batch_keys.values() for key in keys}
        warnings = [
            f"{key} becomes {value}, to fit the new sizes."
            for key, value in changes.items()
            if key not in batch_keys
        ]
        given = given_by(job, request.layout)
        splits = {key: size for key, size in given.items() if key != GPUS and job.options.value(key) != size}
        gpus = self._new_options(request).size(GPUS)
        old_gpus = self._old_options(request).gpus
        on_all_ranks = replace(sizes, data_parallel=gpus)
        edited, edit_warnings = _written(job, {**changes, **splits}, on_all_ranks, old_gpus, request.per_node)
        _check_world_size(edited, gpus, sizes, old_gpus)
        return ToolFile(edited), warnings + edit_warnings

    def reviewed(self, request: ResizeRequest, resized: Resized, advice: list[str]) -> list[str]:
        sizes = resized.sizes
        verdict = check(resized.job, Layout(self._new_options(request).gpus))
        if verdict.errors:
            lead = f"With {sizes}, the job would fail, so nothing is written."
            raise DsbatchError("\n".join([lead, *(located(*error) for error in verdict.errors)]))
        if verdict.sizes != sizes:
            raise DsbatchError(f"{self.name} cannot be edited to run with {sizes}. Set those sizes by hand.")
        warnings = resized.warnings + advice
        if "global_batch" not in resized.before | request.sizes:
            warnings.append(per_gpu_warning(self.name))
        return warnings + verdict.warnings

    def unknown_size(self, key: str) -> DsbatchError:
        mark = self.job.options.mark_of(tuple(key.split(".")))
        cause, fix = why_unknown(self.job, key)
        return DsbatchError(f"{mark.file}:{mark.line}: {cause} {fix}")

    def _old_options(self, request: ResizeRequest) -> Options:
        return self.options(Layout(request.from_gpus))

    def _new_options(self, request: ResizeRequest) -> Options:
        return self.options(request.layout, request.from_gpus)


def _check_world_size(edited: ToolJob, gpus: int, sizes: Sizes, old_gpus: int | None) -> None:
    """Raise if the job still launches another world size, at which it has another global batch."""
    launched = None
    if edited.world_key:
        mark = edited.options.mark_of((GPUS,))
        key = edited.world_key.rpartition(".")[2]
        launched = edited.options.size(GPUS), f"{mark.file}:{mark.line}: {key}"
    elif not isinstance(edited.source, Document):
        from dsbatch.job_files.scripts.launched_size import launched_size

        launched = launched_size(edited.source)
    if not launched or launched[0] == gpus:
        return
    with suppress(SizeError, UnknownError):
        if edited.tool.sizes(edited.options.changed({GPUS: launched[0]})).global_batch == sizes.global_batch:
            return
    raise world_size_error(*launched, gpus, old_gpus)


def _sizes_before(job: ToolJob, old: Options, asked: dict[str, int]) -> dict[str, int]:
    try:
        if old.gpus:
            return job.tool.sizes(old).as_dict()
        before = job.tool.stated(old)
    except SizeError as error:
        if "global_batch" in (stated := job.tool.stated(old)) and old.gpus == job.options.gpus:
            return stated  # The job does not run as it is, and generate is asked to fix it.
        cause = f"{job.name} cannot have run on {counted(old.size(GPUS), 'GPU')}. {error.cause}"
        raise SizeError(cause, "Correct --from-gpus.") from error
    except UnknownError as error:
        if error.args[0] != GPUS and len(asked) < 2:
            raise
        before = {}
    if "global_batch" not in before:
        if not asked and not job.tool.extends_deepspeed:
            raise UnreadableError(
                f"{job.name} holds only per-GPU sizes, so its global batch is unknown. "
                "Give the number of GPUs that it was written for with --from-gpus, or give --global-batch."
            )
        return {"accumulation": 1} | before if before else {}
    return before


def _written(
    job: ToolJob, changes: Changes, on_all_ranks: Sizes, old_gpus: int | None, per_node: int | None
) -> tuple[ToolJob, list[str]]:
    """The edited job. A DeepSpeed config that is part of the same file gets the sizes too."""
    gpus = on_all_ranks.data_parallel
    source = job.source
    config = job.options.value(DEEPSPEED)
    stated = stated_sizes(config) if isinstance(config, dict) else {}
    keys: dict[KeyPath, int] = {
        (key,): size for key, size in size_keys(on_all_ranks).items() if SIZE_NAMES[key] in stated
    }
    if linked := [key for key in changes if key.startswith((f"{DEEPSPEED}.", f"{ACCELERATE}."))]:
        raise DsbatchError(
            f"{job.name} leaves {linked[0]} to another file. Set it to {changes[linked[0]]} there first."
        )
    warnings = []
    if job.world_key and job.options.gpus != gpus:
        mark = job.options.mark_of((GPUS,))
        if mark.file == job.name and not job.world_key.startswith(f"{ACCELERATE}."):
            changes = {**changes, job.world_key: gpus}
        else:
            key = job.world_key.rpartition(".")[2]
            warnings.append(
                f"{mark.file}:{mark.line}: The sizes are for {counted(gpus, 'rank')}: set {key} to {gpus}."
            )
    if isinstance(source, Document):
        edits: dict[KeyPath, Setting] = {_path_in(source, key): value for key, value in changes.items()}
        if isinstance(source.data.get(DEEPSPEED), dict):
            edits |= {(DEEPSPEED, *path): size for path, size in keys.items()}
        return job_of_document(job.tool, with_values(source, edits), job.accelerate_config), warnings

    from dsbatch.job_files.scripts.resizing import resized
    from dsbatch.job_files.tools.script_job import job_of_script

    flags = {key.replace("_", "-"): value for key, value in changes.items()}
    if job.settings and flags.keys() - source.flags.keys():
        raise _settings_file_error(job.name, job.settings.name, on_all_ranks, old_gpus, changes)
    if job.settings:
        for key in changes:
            check_not_interpolated(job.settings, tuple(key.split(".")), ())
    script, script_warnings = resized(source, None if job.world_key else gpus, flags, keys, per_node)
    return job_of_script(script), warnings + script_warnings


def _settings_file_error(
    name: str, settings: str, sizes: Sizes, old_gpus: int | None, changes: Changes
) -> DsbatchError:
    command = ["dsbatch", "generate", "--base", settings, "--gpus", str(sizes.data_parallel)]
    if old_gpus:
        command += ["--from-gpus", str(old_gpus)]
    command += ["--micro-batch", str(sizes.micro_batch), "--accumulation", str(sizes.accumulation)]
    return DsbatchError(f"{name} leaves {' and '.join(changes)} to {settings}. Run: {shlex.join(command)}")


def _path_in(document: Document, key: str) -> KeyPath:
    """The key's path, in the file's own spelling."""
    first, *rest = key.split(".")
    return next((name for name in document.data if name.replace("-", "_") == first), first), *rest

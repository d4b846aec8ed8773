"""Write new sizes into a tool's job, under that tool's own keys."""

import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from dsbatch.batch import SizeError, Sizes, data_parallel, divisors, solve
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.jobs.document import Document, KeyPath
from dsbatch.jobs.editing import check_not_interpolated, with_values
from dsbatch.jobs.findings import GPUS, Setting
from dsbatch.jobs.generating import batch_change, completed, with_learning_rates, world_size_error
from dsbatch.jobs.kinds.checking import check_job, given_by, size_findings, why_unknown
from dsbatch.jobs.kinds.job import ToolJob, job_of_document
from dsbatch.jobs.kinds.options import ACCELERATE, DEEPSPEED, Options
from dsbatch.jobs.kinds.tools.base import Tool
from dsbatch.jobs.layout import Layout
from dsbatch.jobs.negatives import keeping_the_loss
from dsbatch.jobs.sizes import SIZE_NAMES, size_keys, stated_sizes
from dsbatch.jobs.values import UnknownError
from dsbatch.units import counted

Changes = dict[str, Setting]


@dataclass(frozen=True)
class GeneratedJob:
    job: ToolJob
    sizes: Sizes
    before: dict[str, int]
    """The original sizes as far as they are known, with the keys of `Sizes.as_dict`."""
    warnings: list[str]


def resized_job(
    job: ToolJob, layout: Layout, asked: dict[str, int], from_gpus: int | None, per_node: int | None = None
) -> GeneratedJob:
    """The job with sizes that are valid on `layout`. Raises if `check` would find an error in it."""
    tool, given = job.tool, given_by(job, layout)
    old = job.options.changed({GPUS: from_gpus} if from_gpus else {})
    new, rate = old.changed(given), _learning_rate(old)
    try:
        gpus, before = new.size(GPUS), _sizes_before(job, old, asked)
        try:
            wanted = completed(asked, before, {}, data_parallel(gpus, **tool.splits(new)))
            sizes, changes = _chosen(tool, old, new, wanted)
            kept, of_loss = keeping_the_loss(job.negatives, before, sizes, asked)
            if kept != sizes:
                exact = {"micro_batch": kept.micro_batch, "accumulation": kept.accumulation}
                sizes, changes = _chosen(tool, old, new, exact)
        except SizeError as error:
            raise with_learning_rates(error, job.name, rate, before, asked) from error
    except UnknownError as error:
        mark = old.mark_of(tuple(error.args[0].split(".")))
        cause, fix = why_unknown(job, error.args[0])
        raise DsbatchError(f"{mark.file}:{mark.line}: {cause} {fix}") from error
    others = [key for key in changes if not any(key in keys for keys in tool.batch_keys.values())]
    warnings = [f"{key} becomes {changes[key]}, to fit the new sizes." for key in others]
    changes |= {key: size for key, size in given.items() if key != GPUS and job.options.value(key) != size}
    edited, of_edit = _written(job, changes, replace(sizes, data_parallel=gpus), old.gpus, per_node)

    _check_world_size(edited, gpus, sizes, old.gpus)
    verdict = check_job(edited, Layout(gpus))
    if verdict.errors:
        lines = (f"{mark.file}:{mark.line}: {each.message}" for each, mark in verdict.errors)
        raise DsbatchError("\n".join([f"With {sizes}, the job would fail, so nothing is written.", *lines]))
    if verdict.sizes != sizes:
        raise DsbatchError(f"{job.name} cannot be edited to run with {sizes}. Set those sizes by hand.")
    warnings += of_edit + of_loss + batch_change(rate, before.get("global_batch"), sizes.global_batch)
    if "global_batch" not in before | asked:
        warnings.append(
            f"{job.name} holds only per-GPU sizes, so its global batch depends on the world size. "
            "To keep its previous value, give the previous number of GPUs with --from-gpus."
        )
    remaining = (
        (each, mark) for each, mark in verdict.findings if each.level != "note" and each.path != (GPUS,)
    )
    warnings += (f"{mark.file}:{mark.line}: {each.message}" for each, mark in remaining)
    return GeneratedJob(edited, sizes, before, warnings)


def _check_world_size(edited: ToolJob, gpus: int, sizes: Sizes, old_gpus: int | None) -> None:
    """Raise if the job still launches another world size, at which it has another global batch."""
    launched = None
    if edited.world_key:
        mark, key = edited.options.mark_of((GPUS,)), edited.world_key.rpartition(".")[2]
        launched = edited.options.size(GPUS), f"{mark.file}:{mark.line}: {key}"
    elif not isinstance(edited.source, Document):
        from dsbatch.jobs.scripts.launched_size import launched_size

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


def _chosen(tool: Tool, old: Options, new: Options, wanted: dict[str, int]) -> tuple[Sizes, Changes]:
    """The sizes and the keys to write. If the micro-batch is free, it is the largest that the tool allows."""
    tried: list[tuple[Sizes, Changes] | SizeError] = []
    for sizes in _candidates(solve(new.size(GPUS), **tool.splits(new), **wanted), wanted):
        changes = tool.batch_changes(new, sizes)
        try:
            changes |= tool.dependent_changes(old, new.changed(changes))
        except SizeError as error:
            tried.append(error)
            continue
        findings = size_findings(tool, new.changed(changes))
        # The DeepSpeed config is not compared yet, as its sizes may be edited too.
        if not any(each.level == "error" and each.path[0] != DEEPSPEED for each in findings):
            return sizes, changes
        tried.append((sizes, changes))
    if isinstance(tried[0], SizeError):
        raise tried[0]
    return tried[0]


def _candidates(first: Sizes, wanted: dict[str, int]) -> Iterator[Sizes]:
    yield first
    for size in reversed(divisors(first.per_rank)) if "max_micro_batch" in wanted else ():
        if size < first.micro_batch and "accumulation" not in wanted:
            yield replace(first, micro_batch=size, accumulation=first.per_rank // size)


def _written(
    job: ToolJob, changes: Changes, on_all_ranks: Sizes, old_gpus: int | None, per_node: int | None
) -> tuple[ToolJob, list[str]]:
    """The edited job. A DeepSpeed config that is part of the same file gets the sizes too."""
    gpus, source, config = on_all_ranks.data_parallel, job.source, job.options.value(DEEPSPEED)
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
            changes = changes | {job.world_key: gpus}
        else:
            key = job.world_key.rpartition(".")[2]
            warnings.append(
                f"{mark.file}:{mark.line}: The sizes are for {counted(gpus, 'rank')}: set {key} to {gpus}."
            )
    if isinstance(source, Document):
        edits: dict[KeyPath, Setting] = {_path_in(source, key): value for key, value in changes.items()}
        if isinstance(source.data.get(DEEPSPEED), dict):
            edits |= {(DEEPSPEED, *path): size for path, size in keys.items()}
        return job_of_document(job.tool, with_values(source, edits)), warnings

    from dsbatch.jobs.kinds.script_job import job_of_script
    from dsbatch.jobs.scripts.resizing import resized

    flags = {key.replace("_", "-"): value for key, value in changes.items()}
    if job.settings and flags.keys() - source.flags.keys():
        raise _settings_file_error(job.name, job.settings.name, on_all_ranks, old_gpus, changes)
    if job.settings:
        for key in changes:
            check_not_interpolated(job.settings, tuple(key.split(".")), ())
    script, of_script = resized(source, None if job.world_key else gpus, flags, keys, per_node)
    return job_of_script(script), warnings + of_script


def _settings_file_error(
    name: str, settings: str, sizes: Sizes, old_gpus: int | None, changes: Mapping[str, Setting]
) -> DsbatchError:
    command = ["dsbatch", "generate", "--base", settings, "--gpus", str(sizes.data_parallel)]
    command += ["--from-gpus", str(old_gpus)] * bool(old_gpus)
    command += ["--micro-batch", str(sizes.micro_batch), "--accumulation", str(sizes.accumulation)]
    return DsbatchError(f"{name} leaves {' and '.join(changes)} to {settings}. Run: {shlex.join(command)}")


def _path_in(document: Document, key: str) -> KeyPath:
    """The key's path, in the file's own spelling."""
    first, *rest = key.split(".")
    return next((own for own in document.data if own.replace("-", "_") == first), first), *rest


def _learning_rate(options: Options) -> dict[str, object]:
    """The learning rate, at the place that it has in a DeepSpeed config."""
    with suppress(TypeError, ValueError):
        rate = float(options.value(options.first("learning_rate", "optimizer.params.lr", "adam.lr")))
        return {"optimizer": {"params": {"lr": rate}}}
    return {}

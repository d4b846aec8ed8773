"""Give any job file new sizes, and advise on what changes with them."""

import math
from collections.abc import Collection
from dataclasses import replace

from dsbatch.batch import SizeError, Sizes, data_parallel, divisors, solve
from dsbatch.errors import DsbatchError
from dsbatch.job_files.job_file import JobFile, Resized, ResizeRequest
from dsbatch.job_files.layout import PARALLEL_KEYS
from dsbatch.job_files.negatives import keeping_the_loss
from dsbatch.job_files.syntax.values import UnknownError, is_learning_rate
from dsbatch.units import counted

FROM_GPUS_FIX = "To keep its previous value, give the previous number of GPUs with --from-gpus."


def resize(job: JobFile, request: ResizeRequest) -> Resized:
    """The job with sizes that are valid on the layout. Those not asked for change as little as possible.

    Raises if `check` would find an error in the result.
    """
    asked = request.sizes
    try:
        before = job.sizes_before(request)
        parallel = job.parallel_sizes(request)
        try:
            wanted = _completed(asked, before, job.mentioned_sizes(), data_parallel(**parallel))
            sizes = _chosen(job, request, parallel, wanted)
            sizes, advice = keeping_the_loss(job.negatives(), before, sizes, asked)
            changes = job.changes_for(request, sizes)
        except SizeError as error:
            raise _with_learning_rates(error, job, before, asked) from error
    except UnknownError as error:
        raise job.unknown_size(error.args[0]) from error
    edited, warnings = job.edited(request, sizes, changes)
    after = sizes.as_dict() | {name: size for name, size in parallel.items() if name in job.reported_splits}
    resized = Resized(edited, sizes, before, after, warnings)
    advice += batch_change(job.learning_rate(), before.get("global_batch"), sizes.global_batch)
    return replace(resized, warnings=job.reviewed(request, resized, advice))


def batch_change(learning_rate: float | None, old: int | None, new: int) -> list[str]:
    """The advice on the learning rate, if the global batch changes."""
    if not old or old == new:
        return []
    advice = _learning_rate_advice(learning_rate, new / old)
    return [f"The global batch changes from {old} to {new}. To match it, {advice}."]


def per_gpu_warning(name: str) -> str:
    return f"{name} holds only per-GPU sizes, so its global batch depends on the world size. {FROM_GPUS_FIX}"


def world_size_error(launched: int, place: str, gpus: int, old_gpus: int | None) -> DsbatchError:
    """For a world size that `generate` cannot write, and that would change the global batch."""
    return DsbatchError(
        f"{place}: This launches {counted(launched, 'rank')}, which cannot be changed from here. Sizes for "
        f"{gpus} would then give another global batch, so nothing is written. Make the launch use "
        f"{counted(gpus, 'rank')} first, and run this again with --from-gpus {old_gpus or launched}."
    )


def _completed(
    asked: dict[str, int], before: dict[str, int], mentioned: Collection[str], ranks: int
) -> dict[str, int]:
    """The arguments for `solve`: the sizes in `asked`, plus as many of the file's as determine the rest."""
    if {"micro_batch", "accumulation"} <= asked.keys():
        return asked
    total = asked.get("global_batch") or before.get("global_batch")
    if total is None:
        kept = {name: size for name, size in before.items() if name not in PARALLEL_KEYS} | asked
        if not {"micro_batch", "accumulation"} <= kept.keys():
            if any(name not in kept for name in mentioned):
                raise SizeError(
                    "The file does not say what its global batch is.",
                    "Give --global-batch, or the Trainer's current --per_device_train_batch_size and "
                    "--gradient_accumulation_steps with --from-gpus.",
                )
            return kept
        if "accumulation" in asked or not {"micro_batch", "accumulation"} <= before.keys():
            return kept
        total = before["micro_batch"] * before["accumulation"] * ranks
    if asked.keys() & {"micro_batch", "accumulation", "max_micro_batch"}:
        return {"global_batch": total} | asked
    # If the file has no micro-batch, the limit is the one that DeepSpeed would derive on these GPUs.
    implied = -(-before.get("global_batch", total) // (ranks * before.get("accumulation", 1)))
    return {"global_batch": total, "max_micro_batch": before.get("micro_batch", implied)}


def _chosen(job: JobFile, request: ResizeRequest, parallel: dict[str, int], wanted: dict[str, int]) -> Sizes:
    """Solve for the sizes. If the micro-batch is free, it is the largest that the job's rules allow."""
    try:
        first = solve(**parallel, **wanted)
    except SizeError as error:
        raise job.with_working_fix(request, error, wanted) from error
    if "max_micro_batch" in wanted and "accumulation" not in wanted:
        for micro_batch in reversed(divisors(first.per_rank)):
            sizes = Sizes(micro_batch, first.per_rank // micro_batch, first.data_parallel)
            if micro_batch <= first.micro_batch and job.allows(request, sizes):
                return sizes
    return first


def _with_learning_rates(
    error: SizeError, job: JobFile, before: dict[str, int], asked: dict[str, int]
) -> SizeError:
    old = before.get("global_batch")
    fix = error.fix
    if old and error.nearest and all(sizes.global_batch != old for sizes in error.nearest):
        if "global_batch" not in asked:
            fix += " So the global batch must change: choose it with --global-batch."
        for sizes in error.nearest:
            advice = _learning_rate_advice(job.learning_rate(), sizes.global_batch / old)
            fix += f"\n  For {sizes.global_batch}, {advice}."
    return SizeError(f"{job.name}: {error.cause}", fix, error.nearest)


def _learning_rate_advice(rate: float | None, ratio: float) -> str:
    """Advice on the learning rate, by linear and by square-root scaling. The user chooses and applies one."""
    if rate and is_learning_rate(rate):
        lead = f"change the learning rate from {rate:g} to"
    else:
        lead = "multiply the learning rate by"
        rate = 1
    linear, root = rate * ratio, rate * math.sqrt(ratio)
    return f"{lead} {linear:.4g} (linear, for SGD) or {root:.4g} (square root, for Adam)"

"""The full profile that `dsbatch plan` launches: the layers, other settings, and a few real steps."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path

from torch import distributed

from dsbatch.batch import Sizes, divisors
from dsbatch.cost_model.cuts import even_cuts
from dsbatch.cost_model.profile import CalibrationRun, Sharding, write_profile
from dsbatch.device.memory import make_meter
from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.accelerator import current_device
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.job_files.job import Job
from dsbatch.job_files.settings import Settings, can_change_zero, describe_options
from dsbatch.launching.tasks import RESULT_FILE
from dsbatch.plan.overheads import measure_overheads
from dsbatch.plan.shardings import least_available_bytes, measure_sharding, proxy_counts
from dsbatch.train.profiling.quick import profile_parts
from dsbatch.train.setup import PreparedJob, build_engine, prepare
from dsbatch.train.timed_steps import time_and_peaks, timed_steps

_TIMING_SECONDS = 9
_BYTES_PER_PARAMETER = 32  # Adam's weights, gradients, state and workspace, plus headroom.


def run(job: Job, folder: Path, micro_batches: list[int], precisions: list[str]) -> None:
    """`precisions` are profiled besides the job's own."""
    prepared = prepare(job, for_any_layout=True)
    sizes = sorted(
        {max(size - size % (job.batch_norm_group or 1), prepared.least_micro_batch) for size in micro_batches}
    )
    own = Settings.of(job.config)
    precisions = list(dict.fromkeys([own.precision, *precisions]))
    runs = _runs(job, prepared, sizes)  # These run first, while the heap is still like that of a fresh job.
    prepared = prepared.again(job)
    shardings, notes = _shardings(job, prepared, precisions)
    notes += [f"One stage only. {prepared.lazy_model.obstacle}"] * bool(prepared.lazy_model.obstacle)
    overheads = measure_overheads()
    variants = []
    for precision in precisions:
        plain = replace(own, precision=precision)
        variants += [plain, replace(plain, checkpointing=not own.checkpointing)]
        if prepared.dry_run.has_images:
            variants.append(replace(plain, channels_last=not own.channels_last))
    others = variants[1:]
    device_bytes = make_meter(current_device()).device_bytes
    profile = profile_parts(
        job, prepared, sizes, others, _TIMING_SECONDS, device_bytes, tries_fused=bool(others)
    )
    if distributed.get_rank() == 0:
        write_profile(
            folder / RESULT_FILE,
            replace(
                profile,
                runs=runs,
                overheads=overheads,
                shardings=shardings,
                precisions=precisions,
                notes=[*profile.notes, *notes],
            ),
        )


def _runs(job: Job, prepared: PreparedJob, sizes: Sequence[int]) -> list[CalibrationRun]:
    """Real steps at a small and a larger micro-batch, on the layout that needs the least memory."""
    ranks = distributed.get_world_size()
    lazy_model = prepared.lazy_model
    stages = max(count for count in divisors(ranks) if count <= prepared.most_stages(job))
    counts = [sum(layer) for layer in lazy_model.parameter_counts()]
    cuts = even_cuts(counts, lazy_model.trainable(), stages)
    largest = max(
        sum(counts[start:stop]) for start, stop in zip([0, *cuts], [*cuts, len(counts)], strict=True)
    )
    available_bytes = least_available_bytes() - _BYTES_PER_PARAMETER * largest
    fitting = [size for size in sizes if size * stages * prepared.dry_run.sample_bytes * 2 < available_bytes]
    if not fitting:
        return []
    small, large = fitting[0], fitting[-2] if len(fitting) > 2 else fitting[-1]
    accumulation = max(2, stages)
    first = Sizes(small, accumulation, ranks // stages)
    built = build_engine(replace(job.with_layout(first, cuts), compile=False), prepared, is_real=False)
    runs: list[CalibrationRun] = []
    for size in sorted({small, large}):
        is_quick = bool(runs) and runs[0].seconds_per_step < 1
        steps = (3, 2) if is_quick else (2, 1) if size == large else (1, 1)
        seconds, peaks = time_and_peaks(
            timed_steps(built, prepared.train_set, replace(first, micro_batch=size), *steps)
        )
        runs.append(CalibrationRun(cuts, size, accumulation, seconds, peaks))
    stop_engine(built.engine)
    return runs


def _shardings(
    job: Job, prepared: PreparedJob, precisions: Sequence[str]
) -> tuple[list[Sharding], list[str]]:
    own = Settings.of(job.config)
    counts = proxy_counts([count for layer in prepared.lazy_model.parameter_counts() for count in layer])
    stages = range(4) if can_change_zero(job.config) else [own.zero_stage]
    wanted = dict.fromkeys([("fp32", 0), *product(precisions, stages)])
    shardings, notes = [], []
    for precision, stage in wanted:
        settings = replace(own, precision=precision, zero_stage=stage)
        try:
            shardings.append(measure_sharding(job.config, settings, counts))
        except DsbatchError as error:
            if settings == own:
                raise
            notes.append(f"Left out {describe_options(settings.options(job.config))}: {error}")
    return shardings, notes

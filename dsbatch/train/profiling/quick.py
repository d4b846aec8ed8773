"""A profile from a job's layers and transfers, with no engine, which is quick enough for start-up."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from statistics import median
from typing import Any

import torch
from torch import distributed

from dsbatch.cost_model.profile import Profile
from dsbatch.data.batches import on_device
from dsbatch.device.machine import describe_machine
from dsbatch.device.memory import make_meter
from dsbatch.device.timer import seconds_of
from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import optimizer_maker
from dsbatch.job_files.job import Job
from dsbatch.job_files.settings import Settings, describe_options, with_options
from dsbatch.job_files.syntax.document import lookup
from dsbatch.models.calling import forked_rng
from dsbatch.train.profiling.layers import LayerProfiler
from dsbatch.train.profiling.transfers import measure_transfers
from dsbatch.train.setup import PreparedJob


def profile_parts(
    job: Job,
    prepared: PreparedJob,
    sizes: Sequence[int],
    others: Sequence[Settings],
    seconds: float,
    budget: int,
    *,
    tries_fused: bool,
    pass_seconds: float = math.inf,
) -> Profile:
    """Profile the layers under the job's own settings and `others`, at the `sizes` that fit in `budget`."""
    own, meter = Settings.of(job.config), make_meter(current_device())
    device = current_device()
    with forked_rng([device]):
        profiler = LayerProfiler(prepared.lazy_model, prepared.dry_run)
        if job.defers_gradients:
            profiler.defer_gradients(job.sizes.per_rank)
        clips = bool(lookup(job.config, "gradient_clipping", default=1))
        make_optimizer = optimizer_maker(job.config)
        weights = profiler.weights(make_optimizer, clips)
        make_fused = _fused_maker(job.config, make_optimizer, device) if tries_fused else None
        fused = profiler.weights(make_fused, clips) if make_fused else []
        reached = profiler.measure_memory([own, *others], sizes, budget, pass_seconds)
        if not reached:
            raise DsbatchError(
                f"A layer of {job.model} runs out of memory at micro-batch {sizes[0]}. "
                "Use more ranks, or smaller samples."
            )
        if failure := profiler.failures.get(own):
            raise DsbatchError(f"{job.model} fails in training ({failure}). Fix the model or its settings.")
        passes = profiler.passes([own, *others], reached, seconds)
        fetches = [_fetch_seconds(prepared, size, device) / max(1, job.num_workers) for size in reached]
    notes = [
        f"Left out {describe_options(replace(each, zero_stage=own.zero_stage).options(job.config))}: {cause}."
        for each, cause in profiler.failures.items()
    ]
    del profiler
    idle, device_bytes, *waits = world().gather([prepared.idle_bytes, meter.device_bytes, *fetches])
    profile = Profile(
        job=job.config,
        gpus=distributed.get_world_size(),
        device=current_device().type,
        device_bytes=int(min(device_bytes)),
        idle_bytes=int(max(idle)),
        least_micro_batch=prepared.least_micro_batch,
        most_stages=prepared.most_stages(job),
        micro_batches=reached,
        input_bytes=prepared.dry_run.sample_bytes_at(0),
        fetch_seconds=[max(by_rank) for by_rank in waits],
        weights=weights,
        fused_weights=fused,
        passes=passes,
        transfers=measure_transfers(sum(layer.gradient_bytes for layer in weights)),
        notes=notes,
        machine=describe_machine(world()),
    )
    meter.release()
    return profile


def _fused_maker(
    config: dict[str, Any], make_plain: Callable[..., Any], device: torch.device
) -> Callable[..., Any] | None:
    """A factory for the fused version of the job's optimizer, if that is torch's unfused Adam or AdamW."""
    plain = make_plain([torch.nn.Parameter(torch.zeros(1, device=device))])
    is_open = plain.defaults.get("fused", True) is None and not plain.defaults.get("foreach")
    if not is_open or type(plain) not in (torch.optim.Adam, torch.optim.AdamW):
        return None
    return optimizer_maker(with_options(config, replace(Settings.of(config), fused=True).options(config)))


def _fetch_seconds(prepared: PreparedJob, size: int, device: torch.device) -> float:
    dataset, fetch = prepared.train_set, prepared.batches.fetch

    def make(first: int) -> None:
        on_device(fetch(dataset, [(first + n) % len(dataset) for n in range(size)]), device, torch.float32)

    return median(seconds_of(lambda: make(number * size)) for number in range(3))  # noqa: B023

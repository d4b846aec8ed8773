"""The ranks' part of `dsbatch diagnose`: time the job, and variants that each remove one bottleneck."""

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
from torch import distributed

from dsbatch.batch import Sizes, micro_batch_choices
from dsbatch.data.batches import ReadyMade
from dsbatch.device.cuda_meter import nvml_gpu
from dsbatch.device.machine import describe_machine
from dsbatch.device.memory import make_meter
from dsbatch.diagnose.record import DiagnosisRuns, VariantRun
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.job_files.job import Job
from dsbatch.job_files.settings import Settings
from dsbatch.launching.tasks import RESULT_FILE
from dsbatch.records.json_io import FORMAT, write_json
from dsbatch.records.run import Step
from dsbatch.records.step_breakdown import fractions_of, mean_breakdown
from dsbatch.train.auto_layout import choose_layout
from dsbatch.train.profiling.layers import LayerProfiler
from dsbatch.train.setup import build_engine, prepare
from dsbatch.train.timed_steps import WARM_UP_STEPS, timed_steps

_NOTABLE = 0.1
"""A variant is timed only if the part that it addresses takes at least this fraction of a step."""
_GROWTH = 4
_WORKERS = 4
_LEAST_SECONDS, _MOST_STEPS = 1.0, 100
"""Short steps are timed for at least this long, up to this many steps."""


def run(job: Job, folder: Path, steps: int, with_variants: bool = True) -> None:
    """The result file is rewritten after each timed run, because a later run may run out of memory."""
    variants = _VariantTimer(job, steps, folder / RESULT_FILE, with_variants=with_variants)
    variants.take_own()
    if with_variants:
        variants.take_variants()
    stop_engine(variants.built.engine)


class _VariantTimer:
    def __init__(self, job: Job, steps: int, result: Path, *, with_variants: bool) -> None:
        self._prepared, self._steps, self._result = prepare(job), steps, result
        self._job = job = choose_layout(job, self._prepared).job
        self._found = DiagnosisRuns([], len(self._prepared.train_set), describe_machine(world()))
        self._better_cuts = job.cuts
        if job.cuts and with_variants:
            self._better_cuts = choose_layout(replace(job, cuts=None), self._prepared).job.cuts
            if job.sizes.data_parallel == 1:
                profiler = LayerProfiler(
                    self._prepared.lazy_model, self._prepared.dry_run, divides_layers=False
                )
                own = profiler.whole_model_seconds(Settings.of(job.config), job.sizes.micro_batch)
                self._found = replace(self._found, same_work_seconds=world().gather([own])[0])
        self.built = build_engine(job, self._prepared, is_real=False)
        self._own: list[Step] = []

    def take_own(self) -> None:
        job = self._job
        last = self._time(job, warm_up=WARM_UP_STEPS - 1, steps=1)[0] if not self._own else None
        if last:
            enough = math.ceil(_LEAST_SECONDS / max(world().gather([last.seconds])[0]))
            self._steps = max(self._steps, min(_MOST_STEPS, enough))
        with _sampling_gpu() as gpu:
            self._own += self._time(job, warm_up=int(not last or bool(job.num_workers)))
        gpus = [each for each in world().gather_objects(gpu) if each]
        self._keep([_run("own", job, self._own), *self._found.runs[1:]], gpus=gpus)

    def take_variants(self) -> None:
        job, sizes = self._job, self._job.sizes
        fractions = fractions_of(self._found.runs[0].split_seconds)
        self._add(
            "synthetic",
            replace(job, num_workers=0),
            ReadyMade(self._prepared.train_set, self._prepared.batches.collate_fn),
        )
        if fractions["data"] * min(job.stages, 2) >= _NOTABLE:
            self._add("workers", replace(job, num_workers=max(_WORKERS, 2 * job.num_workers)))
        if fractions["communication"] + fractions["idle"] + fractions["optimizer"] >= 2 * _NOTABLE:
            self._add(
                "accumulated", replace(job, sizes=replace(sizes, accumulation=_GROWTH * sizes.accumulation))
            )
        is_idle = job.stages > 1 and fractions["idle"] >= _NOTABLE
        least, group = self._prepared.least_micro_batch, job.batch_norm_group or 1
        choices = micro_batch_choices(sizes.per_rank, least, multiple_of=group)
        smaller = [size for size in choices if size < sizes.micro_batch]
        if is_idle and smaller and sizes.accumulation < _GROWTH * (job.stages - 1):
            aim = sizes.per_rank / (_GROWTH * (job.stages - 1))
            self._add("smaller", _resized(job, min(smaller, key=lambda size: abs(size - aim))))
        self.take_own()  # Time the job again, in case the machine's speed has drifted.
        self._grow([size for size in choices if size > sizes.micro_batch])
        if is_idle and self._better_cuts != job.cuts:
            stop_engine(self.built.engine)
            recut = job.with_layout(sizes, self._better_cuts or [])
            self.built = build_engine(recut, self._prepared.again(recut), is_real=False)
            self._add("recut", recut, warm_up=WARM_UP_STEPS)

    def _grow(self, larger: list[int]) -> None:
        """Time larger micro-batches for as long as throughput improves and they are predicted to fit.

        If the global batch allows no larger micro-batch, the global batch grows too.
        """
        job, last, meter = self._job, self._found.runs[0], make_meter(current_device())
        if job.stages > 1:
            larger = [size for size in larger if job.sizes.per_rank // size >= 2 * job.stages] or larger[:1]
        larger = larger or [_GROWTH * job.sizes.micro_batch]
        while sizes := [size for size in larger if size > last.micro_batch]:
            meter.release()
            resting, peak = meter.held_bytes(), last.peak_bytes[distributed.get_rank()]
            max_growth = (0.9 * meter.reachable_bytes() - resting) / max(1, peak - resting)
            most = last.micro_batch * min(world().gather([max_growth])[0])
            if sizes[0] > most:
                return
            size = max(
                size for size in sizes if size == sizes[0] or size <= min(most, _GROWTH * last.micro_batch)
            )
            before, last = last, self._add("larger", _resized(job, size))
            if last.samples_per_second < (1 + _NOTABLE) * before.samples_per_second:
                return

    def _add(self, kind: str, job: Job, dataset: Any = None, warm_up: int = 1) -> VariantRun:
        longer = (
            max(1, job.sizes.accumulation // self._job.sizes.accumulation) if kind == "accumulated" else 1
        )
        run = _run(kind, job, self._time(job, dataset, warm_up, max(2, self._steps // longer)))
        self._keep([*self._found.runs, run])
        return run

    def _time(self, job: Job, dataset: Any = None, warm_up: int = 1, steps: int = 0) -> list[Step]:
        ahead = math.ceil(job.num_workers * job.prefetch_factor / job.sizes.accumulation)
        # Otherwise the prefetched batches would make the workers look faster than they are.
        count = max(steps or self._steps, 2 * ahead)
        source = dataset or self._prepared.train_set
        return timed_steps(self.built, source, job.sizes, count, max(warm_up, ahead), **job.loader_options)

    def _keep(self, runs: list[VariantRun], **more: Any) -> None:
        self._found = replace(self._found, runs=runs, **more)
        if distributed.get_rank() == 0:
            write_json(self._result, {"format": FORMAT, **asdict(self._found)})


def _resized(job: Job, micro_batch: int) -> Job:
    return replace(
        job, sizes=Sizes(micro_batch, max(1, job.sizes.per_rank // micro_batch), job.sizes.data_parallel)
    )


def _run(kind: str, job: Job, steps: list[Step]) -> VariantRun:
    """Summarise the steps. All ranks get the same figures, and so choose the same variants.

    Slow outliers are dropped, except with loader workers, which deliver batches in bursts.
    """
    limit = math.inf if job.num_workers else 1.5 * median(map(_inner_seconds, steps))
    usual = [step for step in steps if _inner_seconds(step) <= limit]
    breakdown = mean_breakdown(step.split_seconds for step in usual)
    assert breakdown
    return VariantRun(
        kind,
        **vars(job.sizes),
        cuts=job.cuts or [],
        seconds_per_step=max(world().gather([fmean(step.seconds for step in usual)])[0]),
        split_seconds=breakdown,
        peak_bytes=[max(peaks) for peaks in zip(*(step.peak_bytes for step in steps), strict=True)],
        num_workers=job.num_workers,
    )


def _inner_seconds(step: Step) -> float:
    return sum(by_rank[0] for by_rank in (step.split_seconds or {}).values())


@contextmanager
def _sampling_gpu() -> Iterator[dict[str, Any]]:
    """Sample NVML during the block, as an idle GPU slows its PCIe link. The dict is empty without NVML."""
    found: dict[str, Any] = {}
    if current_device().type != "cuda" or not (gpu := nvml_gpu(torch.cuda.current_device())):
        yield found
        return
    samples, done = [], threading.Event()

    def sample() -> None:
        while not done.wait(0.1) and (state := gpu.state()):
            samples.append(state)

    (thread := threading.Thread(target=sample, daemon=True)).start()
    try:
        yield found
    finally:
        done.set()
        thread.join()
    for name in samples[0] if samples else ():
        values = [each[name] for each in samples if name in each]
        found |= {
            "rank": distributed.get_rank(),
            name: fmean(values) if name == "utilisation" else max(values),
        }

"""A few timed steps at fixed sizes, as every rank runs them for a sweep or a plan."""

import gc
from collections.abc import Iterator
from itertools import islice
from statistics import median
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.data.batches import ReadyMade, full_steps
from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.backends import backend_for
from dsbatch.monitor.loop import Monitor
from dsbatch.records.run import Step
from dsbatch.train.setup import JobEngine

# The first step selects kernels and allocates the optimizer's state. The second grows the heap to hold that
# state together with the activations.
WARM_UP_STEPS = 2
_MOST_SKIPPED_STEPS = 100


def timed_steps(
    built: JobEngine, dataset: Any, sizes: Sizes, steps: int, warm_up: int, **loader_options: Any
) -> list[Step]:
    """Full steps at `sizes`, without those that fp16 skipped."""
    backend_for(built.engine, built.loss_fn).resize(sizes)
    one_epoch = full_steps(dataset, (warm_up + steps) * sizes.global_batch, 0)
    collate_fn = None if isinstance(dataset, ReadyMade) else built.collate_fn
    with built.attach(one_epoch, collate_fn=collate_fn, **loader_options) as monitor:
        monitor.time_every_step()
        taken = take_steps(monitor, warm_up + steps + _MOST_SKIPPED_STEPS)
        real = list(islice((step for step in taken if not step.skipped), warm_up + steps))
    del monitor, taken
    if loader_options.get("num_workers"):
        gc.collect()  # This ends the loader workers now, and not during a later step.
    if len(real) < warm_up + steps:
        raise DsbatchError(
            f"More than {_MOST_SKIPPED_STEPS} steps overflowed in fp16, and such steps cannot be timed. "
            "Use a dynamic loss scale, a lower one, or bf16."
        )
    return real[warm_up:]


def time_and_peaks(steps: list[Step]) -> tuple[float, list[int]]:
    """The median step time in seconds, and each rank's highest peak in bytes."""
    peaks = [max(by_step) for by_step in zip(*(step.peak_bytes for step in steps), strict=True)]
    return median(step.seconds for step in steps), peaks


def take_steps(monitor: Monitor, count: int) -> Iterator[Step]:
    """`count` steps, through as many epochs as that takes."""
    return islice((step for _ in range(count) for step in monitor.epoch()), count)

"""Evaluation on the test set."""

import math
from typing import Any

import numpy as np
import torch

from dsbatch.data.batches import fetch, on_device
from dsbatch.data.collating import CollateFn, can_pad, padded_length
from dsbatch.data.masked_targets import IGNORED
from dsbatch.data.sampling import shard, shard_unevenly
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.backends import DeepSpeedBackend
from dsbatch.monitor.loop import Monitor
from dsbatch.monitor.watchdog import watching
from dsbatch.train.datasets.job_batches import JobBatches


def accuracy(
    backend: DeepSpeedBackend,
    dataset: Any,
    collate_fn: CollateFn | None = None,
    fitting: np.ndarray | None = None,
) -> float | None:
    """The fraction of `dataset` that is classified correctly, or None if its targets are not classes.

    `fitting` has, for each sample, how many a micro-batch may have with that one in it.
    """
    if dataset is None or len(dataset) == 0:
        return None
    sizes = backend.sizes
    if fitting is None:
        micro_batches = shard(range(len(dataset)), sizes.micro_batch, sizes.data_parallel, backend.data_rank)
    else:
        micro_batches = shard_unevenly(
            fitting.clip(1, sizes.micro_batch), sizes.data_parallel, backend.data_rank
        )
    upcoming = iter(micro_batches)
    right = scored = 0

    def score(output: Any, target: Any) -> None:
        nonlocal right, scored
        if next(upcoming).weight and _is_classification(output, target):
            right += int((output.argmax(dim=1) == target).sum())
            scored += int((target != IGNORED).sum())

    def load(indices: list[int]) -> Any:
        with watching(backend.ranks.rank, "on a test batch"):
            return on_device(
                fetch(dataset, indices, collate_fn=collate_fn), backend.engine.device, backend.dtype
            )

    backend.evaluate((load(each.indices) for each in micro_batches), len(micro_batches), score)
    all_right, all_scored = map(sum, world().gather([right, scored]))
    return all_right / all_scored if all_scored else None


def fitting_samples(monitor: Monitor, dataset: Any, batches: JobBatches) -> np.ndarray | None:
    """The argument of `accuracy`, from what training has shown to fit. None if all samples have one shape."""
    if dataset is None or not (batches.length_fn or can_pad(batches.collate_fn)):
        return None

    def length_of(index: int) -> int:
        if batches.length_fn:
            return math.ceil(float(batches.length_fn(dataset[index])))
        return padded_length(fetch(dataset, [index], collate_fn=batches.collate_fn), 1)

    return monitor.fitting_samples(np.fromiter(map(length_of, range(len(dataset))), int).clip(1))


def _is_classification(output: Any, target: Any) -> bool:
    if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor) or output.dim() < 2:
        return False
    return not target.is_floating_point() and target.shape == output.shape[:1] + output.shape[2:]

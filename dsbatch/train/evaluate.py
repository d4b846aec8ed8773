"""Evaluation on the test set."""

from typing import Any

import torch

from dsbatch.data.batches import fetch, on_device
from dsbatch.data.collating import CollateFn
from dsbatch.data.masked_targets import IGNORED
from dsbatch.data.sampling import shard
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.backends import DeepSpeedBackend
from dsbatch.monitor.watchdog import watching


def accuracy(backend: DeepSpeedBackend, dataset: Any, collate_fn: CollateFn | None = None) -> float | None:
    """The fraction of `dataset` that is classified correctly, or None if its targets are not classes."""
    if dataset is None or len(dataset) == 0:
        return None
    sizes = backend.sizes
    micro_batches = shard(range(len(dataset)), sizes.micro_batch, sizes.data_parallel, backend.data_rank)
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


def _is_classification(output: Any, target: Any) -> bool:
    if not isinstance(output, torch.Tensor) or not isinstance(target, torch.Tensor) or output.dim() < 2:
        return False
    return not target.is_floating_point() and target.shape == output.shape[:1] + output.shape[2:]

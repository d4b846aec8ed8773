"""Targets of -100, which cross-entropy leaves out of its mean, so that micro-batches count unequally."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset, default_collate

from dsbatch.data.batches import fetch
from dsbatch.data.images import Images
from dsbatch.factories import import_function

IGNORED = -100
_PROBED_SAMPLES = 32


def weight_fn_of(name: str | None, dataset: Any) -> Callable[[Any], Any] | None:
    """A job's `loss_weight`. With no name it is `count_targets` where that matters, and otherwise None."""
    if name:
        return import_function(name)
    return count_targets if _may_be_masked(dataset) else None


def count_targets(batch: Any) -> int:
    return int((batch[1] != IGNORED).sum())


def collate_and_warn_of_masks(samples: list[Any]) -> Any:
    """For a dataset in which `weight_fn_of` found no masked target, but could not look at all of them."""
    batch = default_collate(samples)
    if is_masked(batch[1]):
        warnings.warn(
            f"A target is {IGNORED}, so micro-batches should count unequally. "
            'Set "loss_weight": "dsbatch:count_targets".',
            stacklevel=1,
        )
    return batch


def is_masked(target: Any) -> bool:
    return _has_classes(target) and bool((target == IGNORED).any())


def _has_classes(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and target.dtype in (torch.int16, torch.int32, torch.int64)


def _may_be_masked(dataset: Any) -> bool:
    """Weights change no other result, but a step must load all its micro-batches first to count them."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Images):
        return False
    if type(dataset) is TensorDataset:
        return is_masked(dataset.tensors[1])
    if not _has_classes(first := fetch(dataset, [0])[1]):
        return False
    if first.numel() > 1:
        return True
    if type(dataset) in (list, tuple):
        return any(target == IGNORED for _, target in dataset)
    probed = range(0, len(dataset), 1 + len(dataset) // _PROBED_SAMPLES)
    return any(is_masked(fetch(dataset, [index])[1]) for index in probed)

"""Targets of -100, which cross-entropy leaves out of its mean, so that micro-batches count unequally."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.utils.data import Subset, TensorDataset

from dsbatch.data.batches import fetch
from dsbatch.data.collating import CollateFn
from dsbatch.data.images import Images
from dsbatch.errors import SettingError

IGNORED = -100
_PROBED_SAMPLES = 32
_TARGET_KEYS = "labels", "label", "targets", "target"


def count_targets(batch: Any) -> int:
    """The targets that are not -100, in a pair (input, target) or in a dict with `labels`."""
    return int((batch[target_key(batch) if isinstance(batch, Mapping) else 1] != IGNORED).sum())


def target_key(batch: Mapping[str, Any]) -> str:
    if key := next((each for each in _TARGET_KEYS if each in batch), None):
        return key
    raise SettingError(f'A batch has the keys {", ".join(map(str, batch))}, and no target. Name it "labels".')


def is_masked(target: Any) -> bool:
    return _has_classes(target) and bool((target == IGNORED).any())


def may_be_masked(dataset: Any, collate_fn: CollateFn | None, *, is_padded: bool) -> bool:
    """Weights change no other result, but a step must load all its micro-batches first to count them."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    if isinstance(dataset, Images) and not is_padded:
        return False
    if type(dataset) is TensorDataset and not is_padded:
        return is_masked(dataset.tensors[1])
    if not _has_classes(first := fetch(dataset, [0], collate_fn=collate_fn)[1]):
        return False
    if first.numel() > 1 or is_padded:
        return True
    if type(dataset) in (list, tuple):
        return any(each[target_key(each) if isinstance(each, Mapping) else 1] == IGNORED for each in dataset)
    probed = range(0, len(dataset), 1 + len(dataset) // _PROBED_SAMPLES)
    return any(is_masked(fetch(dataset, [index], collate_fn=collate_fn)[1]) for index in probed)


def _has_classes(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and target.dtype in (torch.int16, torch.int32, torch.int64)

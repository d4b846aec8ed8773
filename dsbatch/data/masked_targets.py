"""Targets of -100, which cross-entropy leaves out of its mean, so that micro-batches count unequally."""

from collections.abc import Mapping
from typing import Any

import torch

from dsbatch.errors import SettingError

IGNORED = -100
TARGET_KEYS = "labels", "label", "targets", "target"


def count_targets(batch: Any) -> int:
    """The targets that are not -100, in a pair (input, target) or in a dict with `labels`."""
    return int((batch[target_key(batch) if isinstance(batch, Mapping) else 1] != IGNORED).sum())


def target_key(batch: Mapping[str, Any]) -> str:
    if key := next((each for each in TARGET_KEYS if each in batch), None):
        return key
    raise SettingError(f'A batch has the keys {", ".join(map(str, batch))}, and no target. Name it "labels".')


def is_masked(target: Any) -> bool:
    return has_classes(target) and bool((target == IGNORED).any())


def has_classes(target: Any) -> bool:
    return isinstance(target, torch.Tensor) and target.dtype in (torch.int16, torch.int32, torch.int64)

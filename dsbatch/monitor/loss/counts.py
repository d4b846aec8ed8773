"""The counts over a batch that a loss may divide by: its samples, its targets, or the sum of a mask."""

import math
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import torch

from dsbatch.data.masked_targets import IGNORED, TARGET_KEYS, has_classes
from dsbatch.policy.loss_laws import NOTHING, SAMPLES, Count

_Path = tuple[Hashable, ...]


def label_counts(batch: Any) -> list[Count]:
    """The counts of the batch's labels that are not -100, the likelier first."""
    keys = (
        [key for key in ("shift_labels", *TARGET_KEYS) if key in batch] if isinstance(batch, Mapping) else [1]
    )
    path = tuple(keys[:1])
    labels = _tensor_at(batch, path)
    if labels is None or not has_classes(labels):
        return []
    whole = Count("targets", path, ignored=IGNORED)
    if labels.dim() < 2:
        return [whole]
    shifted, tokens = whole._replace(skips_first=True), _tensor_at(batch, ("input_ids",))
    may_be_causal = path == ("labels",) and tokens is not None and tokens.shape == labels.shape
    return [shifted, whole] if may_be_causal else [whole, shifted]


def candidate_counts(batch: Any, ignored: int, *, is_weighted: bool) -> list[Count]:
    """All counts that a loss with that `ignore_index` is likely to divide by, the likeliest first."""
    labels = [count._replace(ignored=ignored, is_weighted=is_weighted) for count in label_counts(batch)]
    others = []
    for path, tensor in _tensors(batch, ()):
        if not tensor.dim() or not tensor.numel():
            continue
        for skips_first in (False, True)[: min(2, tensor.dim())]:
            if has_classes(tensor):
                # The loss may mask the padding itself, whose id is then 0 or ends most rows.
                last = int(tensor[..., -1].flatten().mode().values) if tensor.dim() > 1 else 0
                others += [
                    Count("targets", path, skips_first, each, is_weighted) for each in (ignored, 0, last)
                ]
            if tensor.dim() <= 2 or tensor.dtype is torch.bool:
                others.append(Count("values", path, skips_first))
            others.append(Count("elements", path, skips_first))
    return list(dict.fromkeys([*labels, SAMPLES, *others]))


def amount_of(count: Count, batch: Any, samples: int, class_weights: torch.Tensor | None = None) -> float:
    """The count on a batch of that many samples. It is NaN if the batch lacks what is counted."""
    if count in (NOTHING, SAMPLES):
        return float(samples if count == SAMPLES else 1)
    if (tensor := counted_tensor(count, batch)) is None:
        return math.nan
    if count.kind == "elements":
        return float(tensor.numel())
    if count.kind == "values":
        return float(tensor.detach().sum(dtype=torch.float64))
    if not count.is_weighted:
        return float((tensor != count.ignored).count_nonzero())
    targets = tensor[tensor != count.ignored].cpu().long()
    if class_weights is None or ((targets < 0) | (targets >= len(class_weights))).any():
        return math.nan
    return float(class_weights.cpu()[targets].sum(dtype=torch.float64))


def counted_tensor(count: Count, batch: Any) -> torch.Tensor | None:
    tensor = _tensor_at(batch, count.key)
    return tensor[:, 1:] if tensor is not None and count.skips_first else tensor


def _tensor_at(batch: Any, path: _Path) -> torch.Tensor | None:
    for key in path:
        if isinstance(batch, Mapping):
            batch = batch.get(key)
        elif isinstance(batch, list | tuple) and isinstance(key, int) and key < len(batch):
            batch = batch[key]
        else:
            return None
    return batch if isinstance(batch, torch.Tensor) else None


def _tensors(value: Any, path: _Path) -> Iterator[tuple[_Path, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if value.layout is torch.strided and not value.is_complex():
            yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, (*path, key))

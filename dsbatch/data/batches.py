"""From indices to a batch on the engine's device."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import Subset, TensorDataset

from dsbatch.data.collating import CollateFn, collate
from dsbatch.data.images import Images, SeedAndEpoch
from dsbatch.data.sampling import epoch_order


class ReadyMade:
    """A dataset wrapper with no loading cost: it fetches one batch of each size, and then reuses it."""

    def __init__(self, dataset: Any, collate_fn: CollateFn | None = None) -> None:
        self._dataset, self._collate_fn = dataset, collate_fn
        self._batches: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self._dataset)

    def batch(self, indices: list[int], seed_and_epoch: SeedAndEpoch | None) -> Any:
        if len(indices) not in self._batches:
            self._batches[len(indices)] = fetch(self._dataset, indices, collate_fn=self._collate_fn)
        return self._batches[len(indices)]


def is_uniform(dataset: Any, collate_fn: object) -> bool:
    """Whether all samples are known to have one shape, and to draw no global random numbers."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return collate_fn is None and type(dataset) in (Images, ReadyMade, TensorDataset)


def fetch(
    dataset: Any,
    indices: list[int],
    seed_and_epoch: SeedAndEpoch | None = None,
    collate_fn: CollateFn | None = None,
) -> Any:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    if isinstance(dataset, ReadyMade) or (isinstance(dataset, Images) and not collate_fn):
        return dataset.batch(indices, seed_and_epoch)
    many = getattr(dataset, "__getitems__", None)
    return collate(collate_fn, many(indices) if many else [dataset[i] for i in indices])


def full_steps(dataset: Any, samples: int, seed: int) -> Any:
    """A dataset of that many shuffled samples, repeated as needed, to make an epoch with no short step."""
    return Subset(dataset, np.resize(epoch_order(len(dataset), seed, 0), samples).tolist())


def on_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """`batch` with its tensors on `device`, and its floats in `dtype`."""

    is_cuda = torch.device(device).type == "cuda"

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None, non_blocking=is_cuda)

    if type(batch) in (tuple, list) and all(type(each) is torch.Tensor for each in batch):
        return type(batch)(map(move, batch))  # A fast path for the usual batch, with no pytree walk.
    if isinstance(batch, Mapping) and not isinstance(batch, dict):  # Such as a tokenizer's output.
        batch = dict(batch)
    return tree_map_only(torch.Tensor, move, batch)

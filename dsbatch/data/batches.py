"""From indices to a batch on the engine's device."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import Subset, TensorDataset, default_collate

from dsbatch.data.images import Images


def is_uniform(dataset: Any, collate_fn: Callable[[list[Any]], Any] | None) -> bool:
    """Whether all samples are known to have one shape, and to take no random numbers."""
    while type(dataset) is Subset:
        dataset = dataset.dataset
    return collate_fn is None and type(dataset) in (Images, TensorDataset)


def fetch(dataset: Any, indices: list[int]) -> Any:
    while type(dataset) is Subset:
        dataset, indices = dataset.dataset, [int(dataset.indices[index]) for index in indices]
    if isinstance(dataset, Images):
        return dataset.batch(indices)
    many = getattr(dataset, "__getitems__", None)
    return default_collate(many(indices) if many else [dataset[i] for i in indices])


def on_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """`batch` with its tensors on `device`, and its floats in `dtype`."""

    def move(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(device, dtype if tensor.is_floating_point() else None)

    if isinstance(batch, Mapping) and not isinstance(batch, dict):  # Such as a tokenizer's output.
        batch = dict(batch)
    return tree_map_only(torch.Tensor, move, batch)

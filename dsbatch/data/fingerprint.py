"""Checksums that tell datasets apart without running any of their code, which may be slow or random."""

import zlib
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import Subset, TensorDataset

_SAMPLES = 16
_VALUES_PER_TENSOR = 4096


def fingerprint(dataset: Any) -> tuple[int, int]:
    """One checksum of the indices of any `Subset`, and one of a few samples if they are held in memory."""
    order = content = 0
    while isinstance(dataset, Subset):
        order, dataset = zlib.crc32(np.array(dataset.indices, np.int64).tobytes(), order), dataset.dataset
    if type(dataset) in (list, tuple, TensorDataset, torch.Tensor, np.ndarray):
        for index in range(0, len(dataset), 1 + len(dataset) // _SAMPLES):
            for leaf in tree_leaves(dataset[index]):
                content = zlib.crc32(_bytes_of(leaf), content)
    return order, content


def _bytes_of(leaf: Any) -> bytes:
    if isinstance(leaf, np.ndarray) or (type(leaf) is torch.Tensor and leaf.layout == torch.strided):
        leaf = str(leaf.flatten()[:_VALUES_PER_TENSOR].tolist()) if leaf.dtype != object else None
    return ascii(leaf).encode() if isinstance(leaf, str | int | float) else b""

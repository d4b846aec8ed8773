"""Checksums that tell datasets apart without running any of their code, which may be slow or random."""

import pickle
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from dsbatch.tensors import bytes_of

_SAMPLES = 16
_MOST_VALUES = 2**18
_DIGEST_BYTES = 6
"""The ranks exchange checksums as floats, which hold this many exactly."""


def fingerprint(dataset: Any) -> tuple[int, int]:
    """One checksum of the indices of any `Subset`, and one of a few samples if they are held in memory."""
    order = content = 0
    while isinstance(dataset, Subset):
        order, dataset = zlib.crc32(np.array(dataset.indices, np.int64).tobytes(), order), dataset.dataset
    if type(dataset) in (list, tuple, TensorDataset, torch.Tensor, np.ndarray):
        samples = [dataset[index] for index in range(0, len(dataset), 1 + len(dataset) // _SAMPLES)]
        content = _checksum([_bytes_of(leaf) for leaf in leaves_of(samples)])
    return order, content


def checksum_of(samples: list[Any]) -> int:
    """Other objects count only where there is nothing else, as their pickles may differ between ranks."""
    leaves = list(leaves_of(samples))
    contents = list(map(_bytes_of, leaves))
    return _checksum(contents if any(contents) else list(map(_pickled, leaves)))


def size_of(sample: Any) -> int:
    """About the bytes that it takes."""
    leaves = leaves_of(sample)
    return sum(bytes_of(leaf) if isinstance(leaf, torch.Tensor) else len(_pickled(leaf)) for leaf in leaves)


def leaves_of(value: Any) -> Iterator[Any]:
    """A list of plain numbers, such as token ids, is one leaf."""
    if is_dataclass(value) and not isinstance(value, type):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, Mapping):
        value = list(value.values())
    if not isinstance(value, list | tuple) or (value and all(type(item) in (int, float) for item in value)):
        yield value
        return
    for item in value:
        yield from leaves_of(item)


def _checksum(contents: list[bytes]) -> int:
    return int.from_bytes(blake2b(b"\0".join(contents), digest_size=_DIGEST_BYTES).digest(), "big")


def _bytes_of(leaf: Any) -> bytes:
    if type(leaf) is torch.Tensor and leaf.layout == torch.strided:
        flat = leaf.detach().flatten()[:_MOST_VALUES].cpu().resolve_conj()
        return flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
    if hasattr(type(leaf), "__array_interface__"):  # An array, or an image.
        array = np.asarray(leaf)
        return array.ravel()[:_MOST_VALUES].tobytes() if array.dtype != object else b""
    if isinstance(leaf, bytes):
        return leaf
    return ascii(leaf).encode() if isinstance(leaf, str | int | float | list | tuple) else b""


def _pickled(leaf: Any) -> bytes:
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        return pickle.dumps(leaf)
    return b""

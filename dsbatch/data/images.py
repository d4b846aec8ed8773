"""Images held as bytes, and turned into normalised floats a batch at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional
from torch.utils.data import Dataset

Sample = tuple[torch.Tensor, torch.Tensor]


@dataclass(frozen=True)
class Raw:
    """A split as it lies in the files."""

    pixels: np.ndarray
    """Bytes, by sample, channel, row and column."""
    labels: np.ndarray


class Images(Dataset[Sample]):
    """Three-channel images of `side` pixels. Those under 32 pixels are first padded with black."""

    def __init__(self, raw: Raw, mean: Sequence[float], deviation: Sequence[float], side: int) -> None:
        self._pixels = raw.pixels
        self.labels = torch.from_numpy(raw.labels.astype(np.int64))
        self._mean = torch.tensor(mean).view(-1, 1, 1)
        self._deviation = torch.tensor(deviation).view(-1, 1, 1)
        self._side = side

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> Sample:
        images, labels = self.batch([index])
        return images[0], labels[0]

    def batch(self, indices: list[int]) -> Sample:
        images = torch.from_numpy(self._pixels[indices])
        if margin := (32 - images.shape[-1]) // 2:
            images = functional.pad(images, [margin] * 4)
        images = images.float().div_(255).sub_(self._mean).div_(self._deviation)
        if self._side != 32:
            images = functional.interpolate(images, self._side, mode="bilinear", antialias=self._side < 32)
        return images.expand(-1, 3, -1, -1).contiguous(), self.labels[indices]

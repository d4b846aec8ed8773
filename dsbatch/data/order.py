"""The order of a map-style dataset's samples in each epoch."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dsbatch.data.randomness import seeded_randomness
from dsbatch.data.sampling import epoch_order
from dsbatch.errors import SettingError

_KEPT_EPOCHS = 3


class EpochOrder:
    """Shuffled by the seed and the epoch, unshuffled, or as the user's sampler says."""

    def __init__(self, dataset_length: int, seed: int, *, shuffle: bool, sampler: Any = None) -> None:
        if not 0 <= seed < 2**32:
            raise SettingError("seed must be a whole number from 0 to 2**32 - 1.")
        if sampler is not None and not (hasattr(sampler, "__iter__") and hasattr(sampler, "__len__")):
            raise SettingError("sampler must have __iter__ and __len__, as a torch.utils.data.Sampler does.")
        self.seed, self.is_shuffled, self._sampler = seed, shuffle or sampler is not None, sampler
        self.length = dataset_length if sampler is None else len(sampler)
        """The samples in an epoch."""
        self._dataset_length, self._draws = dataset_length, 0
        self._orders: dict[int, Sequence[int] | np.ndarray] = {}
        if not self.length:
            raise SettingError("The sampler is empty: give one with indices.")

    def of(self, epoch: int) -> Any:
        if not self.is_shuffled:
            return range(self.length)
        if epoch not in self._orders:
            if len(self._orders) >= _KEPT_EPOCHS:
                del self._orders[min(self._orders)]
            is_own = self._sampler is None
            self._orders[epoch] = epoch_order(self.length, self.seed, epoch) if is_own else self._drawn(epoch)
        return self._orders[epoch]

    def checksum(self, epoch: int) -> int | None:
        """None unless the order is a sampler's, on which the ranks may disagree."""
        return None if self._sampler is None else zlib.crc32(self.of(epoch).tobytes())

    def _drawn(self, epoch: int) -> np.ndarray:
        """A sampler without `set_epoch` may have its own generator, which a resumed run must advance too."""
        first = epoch if hasattr(self._sampler, "set_epoch") else min(self._draws, epoch)
        for each in range(first, epoch + 1):
            with seeded_randomness(hash((self.seed, each)) % 2**32):
                getattr(self._sampler, "set_epoch", int)(each)
                indices = list(self._sampler)
        self._draws = epoch + 1
        if any(isinstance(index, list | tuple) for index in indices[:1]):
            raise SettingError(
                "sampler gives batches, which the monitor forms itself. Give one of single indices."
            )
        order = np.fromiter(map(int, indices), np.int64)
        if (
            len(order) != self.length
            or not -self._dataset_length <= order.min() <= order.max() < self._dataset_length
        ):
            raise SettingError(
                f"The sampler must give {self.length} indices below {self._dataset_length} in each epoch, "
                f"and does not in epoch {epoch}. Check its __len__."
            )
        return order

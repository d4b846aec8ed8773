"""Micro-batches for one rank, made in the process or by loader workers that outlast a resize."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from dsbatch.batch import Sizes
from dsbatch.data.batches import fetch, is_uniform
from dsbatch.data.sampling import MicroBatch, epoch_order, shard, shard_in_groups
from dsbatch.errors import SettingError

_Order = tuple[int, list[int]]
"""An epoch, and the indices of a micro-batch."""


@dataclass(frozen=True)
class DataPosition:
    epoch: int = 0
    position: int = 0
    """Samples of the epoch that are done."""


class IndexedLoader:
    def __init__(
        self,
        dataset: Any,
        collate_fn: Callable[[list[Any]], Any] | None,
        *,
        workers: int,
        shuffle: bool,
        seed: int,
        data_rank: int,
        prefetch: int = 2,
        pins: bool = False,
        group: int = 1,
        drops_last: bool = False,
    ) -> None:
        if type(workers) is not int or workers < 0 or not 0 <= seed < 2**32:
            raise SettingError(
                "num_workers must be a whole number from 0 up, and seed one from 0 to 2**32 - 1."
            )
        if type(prefetch) is not int or prefetch < 1:
            raise SettingError("prefetch_factor must be a whole number from 1 up.")
        self.drops_last, self._pins = drops_last, pins and torch.cuda.is_available()
        self.length, self.seed, self.shuffle = len(dataset), seed, shuffle
        self._data_rank, self.group = data_rank, group
        self._maker = _Maker(dataset, collate_fn, seed)
        self._order = lru_cache(2)(self._epoch_order)
        self._orders = _Orders()
        self._loader = workers and DataLoader(
            self._maker,
            batch_size=None,
            sampler=self._orders,
            num_workers=workers,
            prefetch_factor=prefetch,
            pin_memory=self._pins,
            collate_fn=_as_it_is,
            persistent_workers=True,
            generator=torch.Generator(),  # Or each restart would draw from the training's random numbers.
        )
        self._stream: Iterator[Any] = iter(())
        self._stream_is_at: tuple[DataPosition, Sizes] | None = None

    def samples(self, place: DataPosition, sizes: Sizes) -> int:
        return min(sizes.global_batch, self.length - place.position)

    def after(self, place: DataPosition, sizes: Sizes) -> DataPosition:
        position = place.position + sizes.global_batch
        needed = sizes.global_batch if self.drops_last else 1
        return (
            replace(place, position=position)
            if position + needed <= self.length
            else DataPosition(place.epoch + 1)
        )

    def shares(self, place: DataPosition, sizes: Sizes) -> list[MicroBatch]:
        indices = self._order(place.epoch)[place.position : place.position + sizes.global_batch]
        listed = list(indices) if isinstance(indices, range) else indices.tolist()
        order = listed, sizes.micro_batch, sizes.data_parallel, self._data_rank
        return shard(*order) if self.group == 1 else shard_in_groups(*order, self.group)

    def batches(self, place: DataPosition, sizes: Sizes, shares: Sequence[MicroBatch] = ()) -> Iterator[Any]:
        """The step's micro-batches. Workers run ahead at these sizes, and start over when they change."""
        shares = shares or self.shares(place, sizes)
        if not isinstance(self._loader, DataLoader):
            made = (self._maker[place.epoch, share.indices] for share in shares)
            yield from (
                (tree_map_only(torch.Tensor, torch.Tensor.pin_memory, each) for each in made)
                if self._pins
                else made
            )
            return
        if self._stream_is_at != (place, sizes):
            self._orders.upcoming = lambda: self._orders_from(place, sizes)
            self._stream = iter(self._loader)
        self._stream_is_at = None
        for share in shares:
            batch = next(self._stream)
            if share is shares[-1]:
                self._stream_is_at = self.after(place, sizes), sizes
            yield batch

    def _epoch_order(self, epoch: int) -> Any:
        return epoch_order(self.length, self.seed, epoch) if self.shuffle else range(self.length)

    def _orders_from(self, place: DataPosition, sizes: Sizes) -> Iterator[_Order]:
        while True:
            yield from ((place.epoch, share.indices) for share in self.shares(place, sizes))
            place = self.after(place, sizes)


class _Orders:
    upcoming: Callable[[], Iterator[_Order]]

    def __iter__(self) -> Iterator[_Order]:
        return self.upcoming()


class _Maker(Dataset[Any]):
    """A sample's random numbers depend on the seed, the epoch and its index alone.

    So a pipeline's first and last stage see the same augmentation, as do a replay and a resumed run.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self._dataset, self._collate_fn, self._seed = dataset, collate_fn, seed

    def __getitem__(self, order: _Order) -> Any:
        epoch, indices = order
        if is_uniform(self._dataset, self._collate_fn):
            return fetch(self._dataset, indices, (self._seed, epoch))
        outside = torch.get_rng_state(), random.getstate(), np.random.get_state()
        try:
            return (self._collate_fn or default_collate)(self._samples(epoch, indices))
        finally:
            torch.set_rng_state(outside[0])
            random.setstate(outside[1])
            np.random.set_state(outside[2])

    def _samples(self, epoch: int, indices: Sequence[int]) -> list[Any]:
        def seeded(index: int) -> int:
            seed = hash((self._seed, epoch, index)) % 2**32
            for start in (torch.default_generator.manual_seed, random.seed, np.random.seed):
                start(seed)
            return index

        # Subset has this method whether or not its dataset gains by it.
        inner = getattr(self._dataset, "dataset", self._dataset)
        if getattr(self._dataset, "__getitems__", None) and getattr(inner, "__getitems__", None):
            seeded(indices[0])
            samples: list[Any] = self._dataset.__getitems__(indices)
            return samples
        return [self._dataset[seeded(index)] for index in indices]


def _as_it_is(batch: Any) -> Any:
    return batch

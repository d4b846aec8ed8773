"""One rank's micro-batches, made in its own process or by loader workers that survive a resize."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import StepBatches, StepSamples
from dsbatch.data.batches import fetch, is_uniform
from dsbatch.data.collating import CollateFn, collate, collate_seeded, pinned
from dsbatch.data.order import EpochOrder
from dsbatch.data.packing import packed, unpacked
from dsbatch.data.randomness import seed_all, seeded_randomness
from dsbatch.data.sampling import MicroBatch, shard, shard_in_groups
from dsbatch.data.workers import Workers, from_workers
from dsbatch.errors import SettingError


def check_map_style(dataset: Any) -> None:
    indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, DataLoader):
        raise SettingError(
            "A DataLoader decides its own batch sizes, in samples or in tokens: give its dataset instead."
        )
    if isinstance(dataset, IterableDataset) or not indexed:
        raise SettingError(
            f"A {type(dataset).__name__} is not a map-style dataset. Give one with __len__ and __getitem__. "
            "Only dsbatch.attach also takes an iterable dataset."
        )
    if len(dataset) == 0:
        raise SettingError("The dataset is empty: give one with samples.")


class _Request(NamedTuple):
    epoch: int
    groups: list[list[int]]
    """The indices of each micro-batch."""
    is_raw: bool
    """True for the samples themselves, which are not collated."""


@dataclass(frozen=True)
class DataPosition:
    epoch: int = 0
    position: int = 0
    """The number of samples of the epoch that are done."""


class IndexedLoader:
    """A `BatchSource` over a map-style dataset, which has `__len__` and `__getitem__`."""

    def __init__(
        self,
        dataset: Any,
        collate_fn: CollateFn | None,
        order: EpochOrder,
        workers: Workers,
        *,
        data_rank: int,
        group: int = 1,
        drops_last: bool = False,
        is_read_at_once: bool = False,
        agree: Callable[[int], bool] = lambda _: True,
    ) -> None:
        """With a `group`, a rank gets the same groups of that many samples at any micro-batch.

        Args:
            is_read_at_once: true if the caller takes all of a step's micro-batches before it runs the first.
            agree: says whether all ranks have passed it the same number.
        """
        self._drops_last, self._workers, self._is_read_at_once = drops_last, workers, is_read_at_once
        self._order, self._length, self._agree = order, order.length, agree
        self._data_rank, self._collate_fn = data_rank, collate_fn
        self._group = group
        self._position = self._next_position = DataPosition()
        self._agreed_epoch: int | None = None
        self._maker = _BatchMaker(dataset, collate_fn, order.seed)
        self._requests = _Requests()
        self._loader = workers.count and DataLoader(
            self._maker,
            batch_size=None,
            sampler=self._requests,
            num_workers=workers.count,
            prefetch_factor=workers.prefetch,
            pin_memory=workers.pins,
            collate_fn=_as_it_is,
            persistent_workers=True,
            # Otherwise each restart of the workers would draw from the training's random generator.
            generator=torch.Generator(),
        )
        self._stream: Iterator[Any] = iter(())
        self._stream_is_at: tuple[DataPosition, Sizes, bool] | None = None

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def samples_done(self) -> int:
        return self._position.epoch * self._length + self._position.position

    def has_step(self, sizes: Sizes) -> bool:
        if self._drops_last and self._length - self._position.position < sizes.global_batch:
            self._position = DataPosition(self.epoch + 1)  # The global batch has grown past what is left.
            return False
        if self._agreed_epoch != self.epoch and (checksum := self._order.checksum(self.epoch)) is not None:
            if not self._agree(checksum):
                raise SettingError(
                    f"The sampler's order in epoch {self.epoch} differs between the ranks. It must give the "
                    "whole epoch, the same on every rank, as dsbatch shards it. Drop any DistributedSampler."
                )
            self._agreed_epoch = self.epoch
        return True

    def micro_batches(self, sizes: Sizes) -> StepBatches:
        at, own = self._position, self._shard(self._position, sizes)
        samples, self._next_position = len(self._indices(at, sizes)), self._after(at, sizes)
        return StepBatches(
            self._loaded(at, sizes, is_raw=False),
            [each.weight for each in own],
            samples,
            counts=[len(each.indices) for each in own],
            is_full=samples == min(sizes.global_batch, self._length),
        )

    def samples(self, sizes: Sizes) -> StepSamples:
        at, ranks = self._position, sizes.data_parallel
        samples, self._next_position = len(self._indices(at, sizes)), self._after(at, sizes)
        counts = [len(range(rank, samples, ranks)) for rank in range(ranks)]
        own = chain.from_iterable(self._loaded(at, sizes, is_raw=True))
        return StepSamples(own, counts, is_full=samples == min(sizes.global_batch, self._length))

    def collated(self, samples: list[Any], number: int) -> Any:
        key = self._order.seed, self.samples_done, self._data_rank, number
        batch = collate_seeded(self._collate_fn, samples, key)
        return pinned(batch) if self._workers.pins else batch

    def keep_groups_of(self, size: int) -> None:
        self._group, self._stream_is_at = size, None

    def commit(self) -> None:
        self._position = self._next_position

    def check_sizes(self, sizes: Sizes) -> None:
        if sizes.micro_batch % self._group:
            raise SettingError(
                f"Micro-batch {sizes.micro_batch} is not a multiple of batch_norm_group, {self._group}. "
                "Change one of them."
            )
        if self._drops_last and sizes.global_batch > self._length:
            raise SettingError(
                f"The dataset's {self._length} samples do not fill a step. Lower the global batch."
            )

    def steps_until(self, epochs: int, sizes: Sizes) -> int:
        whole = math.floor if self._drops_last else math.ceil
        in_this_epoch = whole((self._length - self._position.position) / sizes.global_batch)
        later_epochs = epochs - self.epoch - 1
        return (
            in_this_epoch + later_epochs * whole(self._length / sizes.global_batch)
            if later_epochs >= 0
            else 0
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            **vars(self._position),
            "dataset_length": self._length,
            "seed": self._order.seed if self._order.is_shuffled else -1,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if any(type(state.get(key)) is not int for key in self.state_dict()):
            raise SettingError("That is not the state of a monitor over a map-style dataset.")
        own = self.state_dict()
        for key in ("dataset_length", "seed"):
            if state[key] != own[key]:
                raise SettingError(
                    f"The saved data position is for {key} {state[key]}, not {own[key]}, and would point at "
                    "other samples. Resume with the same data, seed and shuffle."
                )
        self._position = self._next_position = DataPosition(state["epoch"], state["position"])

    def close(self) -> None:
        self._loader, self._stream = 0, iter(())  # PyTorch ends the workers when their iterator is freed.

    def _after(self, at: DataPosition, sizes: Sizes) -> DataPosition:
        position = at.position + sizes.global_batch
        needed = sizes.global_batch if self._drops_last else 1
        return (
            DataPosition(at.epoch, position)
            if position + needed <= self._length
            else DataPosition(at.epoch + 1)
        )

    def _indices(self, at: DataPosition, sizes: Sizes) -> Any:
        return self._order.of(at.epoch)[at.position : at.position + sizes.global_batch]

    def _shard(self, at: DataPosition, sizes: Sizes) -> list[MicroBatch]:
        arguments = self._indices(at, sizes), sizes.micro_batch, sizes.data_parallel, self._data_rank
        return shard(*arguments) if self._group == 1 else shard_in_groups(*arguments, self._group)

    def _requests_of(self, at: DataPosition, sizes: Sizes, *, is_raw: bool) -> list[_Request]:
        if is_raw:
            own = list(map(int, self._indices(at, sizes)[self._data_rank :: sizes.data_parallel]))
            size = self._workers.for_a_whole_step(sizes.per_rank) if self._workers.count else sizes.per_rank
            return [
                _Request(at.epoch, [own[start : start + size]], True) for start in range(0, len(own), size)
            ]
        groups, size = [each.indices for each in self._shard(at, sizes)], 1
        if self._workers.count and self._is_read_at_once:
            size = self._workers.for_a_whole_step(len(groups))
        return [
            _Request(at.epoch, groups[start : start + size], False) for start in range(0, len(groups), size)
        ]

    def _loaded(self, at: DataPosition, sizes: Sizes, *, is_raw: bool) -> Iterator[Any]:
        """Yield each group's batch or samples. Workers prefetch, and restart on a resize or a replay."""
        requests = self._requests_of(at, sizes, is_raw=is_raw)
        if not requests or not isinstance(self._loader, DataLoader):
            for request in requests:
                made = self._maker.made(request)
                yield from map(pinned, made) if self._workers.pins and not is_raw else made
            return
        if self._stream_is_at != (at, sizes, is_raw):
            self._requests.upcoming = lambda: self._requests_from(at, sizes, is_raw=is_raw)
            self._stream = from_workers(iter(self._loader))
        self._stream_is_at = None
        for request in requests:
            made = next(self._stream)
            if request is requests[-1]:
                self._stream_is_at = self._after(at, sizes), sizes, is_raw
            yield from map(unpacked, made) if is_raw else made

    def _requests_from(self, at: DataPosition, sizes: Sizes, *, is_raw: bool) -> Iterator[_Request]:
        while True:
            yield from self._requests_of(at, sizes, is_raw=is_raw)
            at = self._after(at, sizes)


class _Requests:
    upcoming: Callable[[], Iterator[_Request]]

    def __iter__(self) -> Iterator[_Request]:
        return self.upcoming()


class _BatchMaker(Dataset[Any]):
    """Makes batches in which a sample's random numbers depend only on the seed, the epoch and its index.

    A pipeline's first and last stage therefore see the same augmentation, as do a replay and a resumed run.
    """

    def __init__(self, dataset: Any, collate_fn: CollateFn | None, seed: int) -> None:
        self._dataset, self._collate_fn, self._seed = dataset, collate_fn, seed

    def __getitem__(self, request: _Request) -> list[Any]:
        """In a worker. PyTorch would pass each tensor of each sample through a file of its own."""
        made = self.made(request)
        return list(map(packed, made)) if request.is_raw else made

    def made(self, request: _Request) -> list[Any]:
        epoch, groups, is_raw = request
        if is_uniform(self._dataset, self._collate_fn) and not is_raw:
            return [fetch(self._dataset, indices, (self._seed, epoch)) for indices in groups]
        make = _as_it_is if is_raw else partial(collate, self._collate_fn)
        with seeded_randomness():
            return [make(self._samples(epoch, indices)) for indices in groups]

    def _samples(self, epoch: int, indices: list[int]) -> list[Any]:
        def seeded(index: int) -> int:
            seed_all(hash((self._seed, epoch, index)) % 2**32)
            return index

        # Subset always has `__getitems__`, even if the dataset inside it does not.
        inner = getattr(self._dataset, "dataset", self._dataset)
        if getattr(self._dataset, "__getitems__", None) and getattr(inner, "__getitems__", None):
            seeded(indices[0])
            samples: list[Any] = self._dataset.__getitems__(indices)
            return samples
        return [self._dataset[seeded(index)] for index in indices]


def _as_it_is(batch: Any) -> Any:
    return batch

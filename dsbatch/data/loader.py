"""One rank's micro-batches, made in its own process or by loader workers that survive a resize."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.data import DataLoader, Dataset, default_collate

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import StepBatches
from dsbatch.data.batches import fetch, is_uniform
from dsbatch.data.randomness import seed_all, seeded_randomness
from dsbatch.data.sampling import MicroBatch, epoch_order, shard, shard_in_groups
from dsbatch.errors import LoaderWorkerError, SettingError

_Request = tuple[int, list[int]]
"""An epoch, and the indices of a micro-batch."""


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
        """With a `group`, a rank gets the same groups of that many samples at any micro-batch."""
        if type(workers) is not int or workers < 0 or not 0 <= seed < 2**32:
            raise SettingError(
                "num_workers must be a whole number from 0 up, and seed one from 0 to 2**32 - 1."
            )
        if type(prefetch) is not int or prefetch < 1:
            raise SettingError("prefetch_factor must be a whole number from 1 up.")
        self._drops_last, self._pins = drops_last, pins and torch.cuda.is_available()
        self._length, self._seed, self._shuffle = len(dataset), seed, shuffle
        self._data_rank, self._group = data_rank, group
        self._position = self._next_position = DataPosition()
        self._maker = _BatchMaker(dataset, collate_fn, seed)
        self._order = lru_cache(2)(self._epoch_order)
        self._requests = _Requests()
        self._loader = workers and DataLoader(
            self._maker,
            batch_size=None,
            sampler=self._requests,
            num_workers=workers,
            prefetch_factor=prefetch,
            pin_memory=self._pins,
            collate_fn=_as_it_is,
            persistent_workers=True,
            # Otherwise each restart of the workers would draw from the training's random generator.
            generator=torch.Generator(),
        )
        self._stream: Iterator[Any] = iter(())
        self._stream_is_at: tuple[DataPosition, Sizes] | None = None

    @property
    def epoch(self) -> int:
        return self._position.epoch

    @property
    def samples_done(self) -> int:
        return self._position.epoch * self._length + self._position.position

    def micro_batches(self, sizes: Sizes) -> StepBatches:
        if self._drops_last and self._length - self._position.position < sizes.global_batch:
            self._position = DataPosition(self.epoch + 1)  # The global batch has grown past what is left.
        at = self._position
        own, samples = self._shard(at, sizes), min(sizes.global_batch, self._length - at.position)
        self._next_position = self._after(at, sizes)
        return StepBatches(
            self._batches(at, sizes, own),
            [each.weight for each in own],
            samples,
            own_samples=sum(len(each.indices) for each in own),
            is_full=samples == min(sizes.global_batch, self._length),
        )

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

    def state_dict(self) -> dict[str, int]:
        return {
            **vars(self._position),
            "dataset_length": self._length,
            "seed": self._seed if self._shuffle else -1,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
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

    def _shard(self, at: DataPosition, sizes: Sizes) -> list[MicroBatch]:
        indices = self._order(at.epoch)[at.position : at.position + sizes.global_batch]
        arguments = indices, sizes.micro_batch, sizes.data_parallel, self._data_rank
        return shard(*arguments) if self._group == 1 else shard_in_groups(*arguments, self._group)

    def _batches(self, at: DataPosition, sizes: Sizes, own: Sequence[MicroBatch]) -> Iterator[Any]:
        """Yield the micro-batches. Workers prefetch at these sizes, and restart on a resize or a replay."""
        if not isinstance(self._loader, DataLoader):
            for each in own:
                batch = self._maker[at.epoch, each.indices]
                yield tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batch) if self._pins else batch
            return
        if self._stream_is_at != (at, sizes):
            self._requests.upcoming = lambda: self._requests_from(at, sizes)
            self._stream = iter(self._loader)
        self._stream_is_at = None
        for each in own:
            batch = self._next_from_workers()
            if each is own[-1]:
                self._stream_is_at = self._after(at, sizes), sizes
            yield batch

    def _next_from_workers(self) -> Any:
        try:
            return next(self._stream)
        except (RuntimeError, OSError, EOFError) as error:
            # What PyTorch raises for a dead worker depends on the moment, and may be a connection error.
            for worker in getattr(self._stream, "_workers", ()):
                if code := worker.exitcode:
                    raise LoaderWorkerError(f"signal {-code}" if code < 0 else f"exit code {code}") from error
            raise

    def _epoch_order(self, epoch: int) -> Any:
        return epoch_order(self._length, self._seed, epoch) if self._shuffle else range(self._length)

    def _requests_from(self, at: DataPosition, sizes: Sizes) -> Iterator[_Request]:
        while True:
            yield from ((at.epoch, each.indices) for each in self._shard(at, sizes))
            at = self._after(at, sizes)


class _Requests:
    upcoming: Callable[[], Iterator[_Request]]

    def __iter__(self) -> Iterator[_Request]:
        return self.upcoming()


class _BatchMaker(Dataset[Any]):
    """Makes batches in which a sample's random numbers depend only on the seed, the epoch and its index.

    A pipeline's first and last stage therefore see the same augmentation, as do a replay and a resumed run.
    """

    def __init__(self, dataset: Any, collate_fn: Callable[[list[Any]], Any] | None, seed: int) -> None:
        self._dataset, self._collate_fn, self._seed = dataset, collate_fn, seed

    def __getitem__(self, request: _Request) -> Any:
        epoch, indices = request
        if is_uniform(self._dataset, self._collate_fn):
            return fetch(self._dataset, indices, (self._seed, epoch))
        with seeded_randomness():
            return (self._collate_fn or default_collate)(self._samples(epoch, indices))

    def _samples(self, epoch: int, indices: Sequence[int]) -> list[Any]:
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

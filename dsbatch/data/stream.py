"""The steps of an iterable dataset."""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import StepBatches, StepSamples
from dsbatch.data.collating import CollateFn, collate_seeded, pinned
from dsbatch.data.fingerprint import fingerprint
from dsbatch.data.packing import packed, unpacked
from dsbatch.data.workers import Workers, from_workers
from dsbatch.errors import SettingError

_WORKER_SAMPLES = 16
"""The workers take turns with this many samples. It is fixed, so that the order is the same at any sizes."""
_COMPARED_SAMPLES = 4


class Ranks(Protocol):
    def gather(self, values: Sequence[float]) -> list[list[float]]: ...

    def gather_objects(self, own: Any) -> list[Any]: ...


def is_stream(dataset: Any) -> bool:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if isinstance(dataset, DataLoader):
        return False
    return isinstance(dataset, IterableDataset) or (hasattr(dataset, "__iter__") and not is_indexed)


class StreamLoader:
    """A `BatchSource` over each data-parallel rank's own stream. It holds a step's samples until `commit`.

    If all ranks turn out to read the same stream, each keeps its own part of it.
    """

    _anchor: Any
    """A state of the dataset, or None for its start."""
    _taken: int
    """The samples that have been trained on since."""
    _held: list[Any]
    _reader: Iterator[Any] | None
    _has_ended: bool

    def __init__(
        self,
        dataset: Any,
        collate_fn: CollateFn | None,
        workers: Workers,
        ranks: Ranks,
        *,
        seed: int,
        data_rank: int,
        data_parallel: int,
        drops_last: bool,
    ) -> None:
        if workers.count and not isinstance(dataset, IterableDataset):
            raise SettingError("Loader workers can read only an IterableDataset. Leave num_workers at 0.")
        self._dataset, self._collate_fn, self._workers, self._ranks = dataset, collate_fn, workers, ranks
        self._seed, self._data_rank, self._drops_last = seed, data_rank, drops_last
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._has_state = has_state and not workers.count  # With workers, the state is in their processes.
        self.epoch = self.samples_done = 0
        self._is_shared: bool | None = None if data_parallel > 1 else False
        self._counts = [0] * data_parallel
        """The samples of the current step, by data-parallel rank."""
        self._placeholder: list[Any] = []
        self._start_at(None, 0)

    def has_step(self, sizes: Sizes) -> bool:
        if self._is_shared is None:
            self._is_shared = self._reads_as_the_others(sizes)
        self._fill(sizes.global_batch if self._is_shared else sizes.per_rank, sizes)
        own, ends = self._own(sizes), self._held[:1] + self._held[-1:]
        figures = self._data_rank, len(own), _checksum(own[:1]), self._is_shared and _checksum(ends)
        *columns, firsts = self._ranks.gather(figures)
        if len(set(firsts)) > 1:
            raise SettingError(
                "The ranks began with the same stream, which the monitor shards, and now read different "
                "samples. Give the stream a random generator of its own, with the same seed on every rank."
            )
        rows = zip(*columns, strict=True)
        by_rank: dict[float, list[float]] = {}
        for rank, *found in rows:
            if by_rank.setdefault(rank, found) != found:
                raise SettingError(
                    f"The ranks that share data-parallel rank {rank:.0f}, such as a pipeline's stages, read "
                    "different streams. Shard and seed the stream by the data-parallel rank."
                )
        self._counts = [int(by_rank[rank][0]) for rank in sorted(by_rank)]
        if sum(self._counts) >= (sizes.global_batch if self._drops_last else 1):
            self._keep_a_placeholder(own)
            return True
        if not any(self._ranks.gather([self._taken or self._anchor is not None])[0]):
            raise SettingError(
                f"The stream has too few samples for a step in epoch {self.epoch}. If it is a generator, "
                "it can be read only once: give an IterableDataset."
            )
        self.epoch += 1
        self._start_at(None, 0)
        return False

    def micro_batches(self, sizes: Sizes) -> StepBatches:
        own, samples = self._own(sizes), sum(self._counts)
        count = -(-max(self._counts) // sizes.micro_batch)
        groups = [
            own[len(own) * number // count : len(own) * (number + 1) // count] for number in range(count)
        ]
        return StepBatches(
            (self.collated(group or self._placeholder, number) for number, group in enumerate(groups)),
            [len(group) * count * sizes.data_parallel / samples for group in groups],
            samples,
            counts=[len(group) or 1 for group in groups],
            is_full=samples == sizes.global_batch,
        )

    def samples(self, sizes: Sizes) -> StepSamples:
        return StepSamples(iter(self._own(sizes)), self._counts, sum(self._counts) == sizes.global_batch)

    def collated(self, samples: list[Any], number: int) -> Any:
        key = self._seed, self.samples_done, self._data_rank, number
        batch = collate_seeded(self._collate_fn, samples, key)
        return pinned(batch) if self._workers.pins else batch

    def commit(self) -> None:
        taken = sum(self._counts) if self._is_shared else self._counts[self._data_rank]
        del self._held[:taken]
        self._taken, self.samples_done = self._taken + taken, self.samples_done + sum(self._counts)

    def check_sizes(self, sizes: Sizes) -> None:
        """A stream takes any sizes."""

    def steps_until(self, epochs: int, sizes: Sizes) -> int:
        raise SettingError("The number of steps in a stream is not known before it ends.")

    def state_dict(self) -> dict[str, Any]:
        """Call it on all ranks. It has each data-parallel rank's position."""
        if self._has_state and self._reader and not self._held and not self._has_ended:
            self._anchor, self._taken = self._dataset.state_dict(), 0
        positions = dict(self._ranks.gather_objects((self._data_rank, (self._anchor, self._taken))))
        return {
            "epoch": self.epoch,
            "samples": self.samples_done,
            "is_shared": self._is_shared,
            "workers": self._workers.count,
            "streams": [list(positions[rank]) for rank in sorted(positions)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(streams := state.get("streams"), list):
            raise SettingError("That is not the state of a monitor over a stream.")
        if (len(streams) != len(self._counts) and not state["is_shared"]) or state[
            "workers"
        ] != self._workers.count:
            raise SettingError(
                f"The streams were saved at data-parallel size {len(streams)} with {state['workers']} loader "
                "workers, and their positions mean nothing at other numbers. Resume with the same."
            )
        anchor, taken = streams[0 if state["is_shared"] else self._data_rank]
        if anchor is not None and not self._has_state:
            raise SettingError(
                "The saved position is the stream's own state, and this one has no load_state_dict."
            )
        self.epoch, self.samples_done, self._is_shared = state["epoch"], state["samples"], state["is_shared"]
        self._start_at(anchor, taken)

    def close(self) -> None:
        self._reader = None

    def _start_at(self, anchor: Any, taken: int) -> None:
        self._anchor, self._taken, self._held, self._reader, self._has_ended = anchor, taken, [], None, False

    def _own(self, sizes: Sizes) -> list[Any]:
        if self._is_shared:
            return self._held[self._data_rank : sizes.global_batch : sizes.data_parallel]
        return self._held[: sizes.per_rank]

    def _fill(self, count: int, sizes: Sizes) -> None:
        # After an error a generator only says that it has ended, so the next call opens the stream again.
        if (reader := self._reader) is None:
            reader, self._held = islice(self._open(sizes.per_rank), self._taken, None), []
        self._reader = None
        self._held += islice(reader, max(0, count - len(self._held)))
        self._reader, self._has_ended = reader, len(self._held) < count

    def _open(self, per_rank: int) -> Iterator[Any]:
        getattr(self._dataset, "set_epoch", int)(self.epoch)
        if self._anchor is not None:
            self._dataset.load_state_dict(self._anchor)
        if not (workers := self._workers).count:
            return chain(self._dataset)
        loader = DataLoader(
            self._dataset,
            batch_size=_WORKER_SAMPLES,
            num_workers=workers.count,
            prefetch_factor=max(workers.prefetch, -(-per_rank // (_WORKER_SAMPLES * workers.count))),
            collate_fn=packed,
            generator=torch.Generator().manual_seed(hash((self._seed, self.epoch)) % 2**32),
        )
        return chain.from_iterable(map(unpacked, from_workers(iter(loader))))

    def _reads_as_the_others(self, sizes: Sizes) -> bool:
        """True if the first samples differ from each other, and are the same on all ranks."""
        self._fill(_COMPARED_SAMPLES, sizes)
        first = self._held[:_COMPARED_SAMPLES]
        is_telling = len({_checksum([each]) for each in first}) > 1
        checksums, telling = self._ranks.gather([_checksum(first), is_telling])
        return len(set(checksums)) == 1 and all(telling)

    def _keep_a_placeholder(self, own: Sequence[Any]) -> None:
        """A rank whose stream has ended must still run forward and backward, on a sample of weight 0."""
        self._placeholder = list(own[:1]) or self._placeholder
        if not all(self._counts):
            offered = self._ranks.gather_objects(packed(self._placeholder) if own else None)
            self._placeholder = self._placeholder or unpacked(next(filter(None, offered)))


def _checksum(samples: Sequence[Any]) -> int:
    """Samples in which `fingerprint` finds no value, such as images, are compared as pickles."""
    if checksum := fingerprint([dict(each) if isinstance(each, Mapping) else each for each in samples])[1]:
        return checksum
    with suppress(SettingError):
        return zlib.crc32(b"".join(packed([each]) for each in samples))
    return 0

"""The steps of an iterable dataset."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import chain, islice
from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader, IterableDataset

from dsbatch.batch import Sizes
from dsbatch.data.batch_source import StepBatches, StepSamples
from dsbatch.data.collating import CollateFn, collate_seeded, pinned
from dsbatch.data.fingerprint import checksum_of, leaves_of, size_of
from dsbatch.data.packing import packed, unpacked
from dsbatch.data.randomness import PrivateRandomness, state_checksums
from dsbatch.data.stream_kind import COMPARED_SAMPLES, SAY_WHICH, StreamStart, is_shared
from dsbatch.data.workers import Workers, from_workers
from dsbatch.errors import SettingError
from dsbatch.units import MIB

_WORKER_SAMPLES = 16
"""The workers take turns with this many samples. It is fixed, so that the order is the same at any sizes."""
_COMPARED_BYTES = 64 * MIB
"""The samples that are compared are held until they are trained on, so fewer large ones are."""
_LEAST_COMPARED_SAMPLES = 16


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

    If all ranks read the same stream, each keeps its own part of it. Make it on all ranks.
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
        sizes: Sizes,
        drops_last: bool,
        kind: str | None = None,
    ) -> None:
        """`kind` is "sharded" or "shared". Without one, the ranks compare their first samples."""
        if workers.count and not isinstance(dataset, IterableDataset):
            raise SettingError("Loader workers can read only an IterableDataset. Leave num_workers at 0.")
        self._dataset, self._collate_fn, self._workers, self._ranks = dataset, collate_fn, workers, ranks
        self._seed, self._data_rank, self._drops_last = seed, data_rank, drops_last
        has_state = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        self._has_state = has_state and not workers.count  # With workers, the state is in their processes.
        self.epoch = self.samples_done = 0
        data_parallel, self._per_rank = sizes.data_parallel, sizes.per_rank
        self._is_shared = kind == "shared" and data_parallel > 1
        self._counts = [0] * data_parallel
        """The samples of the current step, by data-parallel rank."""
        self._placeholder: list[Any] = []
        self._start_at(None, 0)
        self._is_known = bool(kind) or data_parallel == 1
        # The start of a stream with a state is read only if no saved state says what kind it is.
        if not self._is_known and not self._has_state:
            self._compare_starts()

    def has_step(self, sizes: Sizes) -> bool:
        if not self._is_known:
            self._compare_starts()
        with self._randomness.in_use() if self._is_shared or self._keeps_randomness else nullcontext():
            self._fill(sizes.global_batch if self._is_shared else sizes.per_rank)
        own, ends = self._own(sizes), self._held[:1] + self._held[: sizes.global_batch][-1:]
        figures = self._data_rank, len(own), checksum_of(own[:1]), self._is_shared and checksum_of(ends)
        *columns, firsts = self._ranks.gather(figures)
        if len(set(firsts)) > 1:
            raise SettingError(
                "The ranks were taken to read the same stream, which the monitor shards, and now read "
                f"different samples. {SAY_WHICH}"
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

    def keep_groups_of(self, size: int) -> None:
        assert size == 1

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
            "is_shared": self._is_shared if self._is_known else None,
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
        was_shared = self._is_shared if state["is_shared"] is None else state["is_shared"]
        if self._is_known and was_shared != self._is_shared and len(self._counts) > 1:
            kind = "shared" if was_shared else "sharded"
            raise SettingError(
                f"The saved position is that of a {kind} stream, and this one is not. Give attach "
                f'stream="{kind}" to go on as before, or start the epoch again from its first sample.'
            )
        anchor, taken = streams[0 if state["is_shared"] else self._data_rank]
        if anchor is not None and not self._has_state:
            raise SettingError(
                "The saved position is the stream's own state, and this one has no load_state_dict."
            )
        is_at_the_start = not self.samples_done and self._reader is not None
        self.epoch, self.samples_done = state["epoch"], state["samples"]
        self._is_shared = was_shared
        self._is_known |= state["is_shared"] is not None
        if is_at_the_start and not self.epoch and anchor is None:
            # The stream may not give the compared samples a second time.
            assert self._reader
            self._reader, self._held = islice(chain(self._held, self._reader), taken, None), []
            self._taken = taken
        else:
            self._start_at(anchor, taken)

    def close(self) -> None:
        self._reader = None

    def _start_at(self, anchor: Any, taken: int) -> None:
        self._anchor, self._taken, self._held, self._reader, self._has_ended = anchor, taken, [], None, False
        self._randomness = PrivateRandomness(hash((self._seed, self.epoch)) % 2**32)
        """A shared stream draws from it, and so is shuffled alike on all ranks."""
        self._keeps_randomness = False
        """True if another stream has begun to draw from it, and may have seeded it."""

    def _own(self, sizes: Sizes) -> list[Any]:
        if self._is_shared:
            return self._held[self._data_rank : sizes.global_batch : sizes.data_parallel]
        return self._held[: sizes.per_rank]

    def _fill(self, count: int) -> None:
        # After an error a generator only says that it has ended, so the next call opens the stream again.
        if (reader := self._reader) is None:
            reader, self._held = islice(self._open(), self._taken, None), []
        self._reader = None
        self._held += islice(reader, max(0, count - len(self._held)))
        self._reader, self._has_ended = reader, len(self._held) < count

    def _open(self) -> Iterator[Any]:
        getattr(self._dataset, "set_epoch", int)(self.epoch)
        if self._anchor is not None:
            self._dataset.load_state_dict(self._anchor)
        if not (workers := self._workers).count:
            return chain(self._dataset)
        loader = DataLoader(
            self._dataset,
            batch_size=_WORKER_SAMPLES,
            num_workers=workers.count,
            prefetch_factor=max(workers.prefetch, -(-self._per_rank // (_WORKER_SAMPLES * workers.count))),
            collate_fn=packed,
            generator=torch.Generator().manual_seed(hash((self._seed, self.epoch)) % 2**32),
        )
        return chain.from_iterable(map(unpacked, from_workers(iter(loader))))

    def _compare_starts(self) -> None:
        """The samples are held for training, unless the dataset can go back to its start."""
        state = None
        if self._has_state:
            with suppress(TypeError):  # Some libraries' `state_dict` needs arguments.
                state = copy.deepcopy(self._dataset.state_dict())
        own = self._read_the_start()
        self._keeps_randomness = bool(own.random_states)
        if state is not None:
            self._start_at(None, 0)
            self._dataset.load_state_dict(state)
        starts = dict(self._ranks.gather_objects((self._data_rank, own)))
        self._is_shared = is_shared([starts[rank] for rank in sorted(starts)])
        self._is_known = True

    def _read_the_start(self) -> StreamStart:
        own_states = state_checksums()
        with self._randomness.in_use():
            seeded_states = state_checksums()
            self._fill(_LEAST_COMPARED_SAMPLES)
            sample_bytes = sum(map(size_of, self._held)) / max(1, len(self._held))
            self._fill(int(min(COMPARED_SAMPLES, _COMPARED_BYTES / max(1, sample_bytes))))
            used = [name for name, state in state_checksums().items() if state != seeded_states[name]]
        parts = zip(
            *([checksum_of([leaf]) for leaf in leaves_of(sample)] for sample in self._held), strict=False
        )
        return StreamStart(
            [checksum_of([sample]) for sample in self._held],
            self._has_ended,
            {name: own_states[name] for name in used},
            frozenset(hash(part) for part in parts if len(set(part)) > 1),
        )

    def _keep_a_placeholder(self, own: Sequence[Any]) -> None:
        """A rank whose stream has ended must still run forward and backward, on a sample of weight 0."""
        self._placeholder = list(own[:1]) or self._placeholder
        if not all(self._counts):
            offered = self._ranks.gather_objects(packed(self._placeholder) if own else None)
            self._placeholder = self._placeholder or unpacked(next(filter(None, offered)))

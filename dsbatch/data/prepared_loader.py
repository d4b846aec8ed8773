"""Taking apart a DataLoader that accelerate has prepared, so that the monitor loads the same steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils.data import BatchSampler, DataLoader, default_collate

from dsbatch.errors import SettingError


class LoaderParts(NamedTuple):
    """Those of `attach`'s arguments that a loader stands for."""

    dataset: Any
    collate_fn: Any
    sampler: Any
    num_workers: int
    prefetch_factor: int
    pin_memory: bool
    drop_last: bool


def is_prepared(loader: Any) -> bool:
    return type(loader).__module__ == "accelerate.data_loader" and isinstance(loader, DataLoader)


def parts_of(loader: Any) -> LoaderParts:
    """Call it on all ranks."""
    from accelerate.data_loader import BatchSamplerShard, DataLoaderShard
    from accelerate.utils import synchronize_rng_states

    batches = loader.batch_sampler
    if isinstance(batches, BatchSamplerShard):
        batches = batches.batch_sampler
    if not isinstance(loader, DataLoaderShard) or isinstance(
        loader.dataset, torch.utils.data.IterableDataset
    ):
        raise SettingError(
            "attach takes a prepared loader only over a map-style dataset. Give it the dataset."
        )
    if type(batches) is not BatchSampler or loader.worker_init_fn:
        own = "worker_init_fn" if loader.worker_init_fn else "batch_sampler"
        raise SettingError(
            f"attach forms the batches and starts the workers itself, and cannot use the loader's {own}. "
            "Give it the dataset, with a sampler for the order."
        )
    if loader.rng_types:  # The loader would do so at the start of each epoch.
        synchronize_rng_states(loader.rng_types, loader.synchronized_generator)
    return LoaderParts(
        loader.dataset,
        None if loader.collate_fn is default_collate else loader.collate_fn,
        _LoadersOrder(batches.sampler, loader.generator),
        loader.num_workers,
        loader.prefetch_factor or 2,
        loader.pin_memory,
        batches.drop_last,
    )


class _LoadersOrder:
    def __init__(self, sampler: Any, generator: torch.Generator | None) -> None:
        self._sampler = sampler
        self._generator = generator
        if hasattr(sampler, "set_epoch"):
            self.set_epoch = sampler.set_epoch

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        if self._generator:  # A loader first draws its workers' seed, and may share the generator.
            torch.empty((), dtype=torch.int64).random_(generator=self._generator)
        yield from self._sampler

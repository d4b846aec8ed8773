"""The batches that the Trainer's own loader makes, with the samples that they were collated from."""

from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader

from dsbatch.data.collating import CollateFn, collate, padded_length, sequence_of, tensors_in
from dsbatch.data.masked_targets import IGNORED
from dsbatch.data.packing import packed, unpacked
from dsbatch.errors import SettingError

_KEY = "dsbatch_samples"


def token_length(sample: Any) -> int | None:
    """The tokens that a sample takes in a batch by itself, or None if it is not tokenized."""
    if not isinstance(sample, Mapping):
        return None

    def length(*keys: str) -> int:
        return max(_last_dimension(sample.get(key)) for key in keys)

    if answer := length("chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids"):
        return 2 * (length("prompt_ids", "prompt_input_ids") + answer)  # A preference pair takes two rows.
    return (length("input_ids") and length("input_ids", "labels")) or None


def _last_dimension(value: Any) -> int:
    if isinstance(value, list | tuple):
        return len(value)
    return int(value.shape[-1]) if getattr(value, "ndim", 0) else 0


@dataclass
class _Carried:
    """Not a list, so that pinning a batch and moving it to the device leave it alone."""

    count: int
    samples: list[Any] | None

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader worker would otherwise put each of the samples' tensors into shared memory."""
        try:
            return _arrived, (self.count, self.samples and packed(self.samples))
        except SettingError:
            return _arrived, (self.count, None)


def _arrived(count: int, content: bytes | None) -> _Carried:
    return _Carried(count, unpacked(content) if content else None)


@dataclass
class _CarryingCollator:
    collate_fn: CollateFn
    has_length_fn: bool

    def __call__(self, samples: list[Any]) -> Any:
        if type(samples) is not list or not samples:
            return self.collate_fn(samples)
        is_useful = self.has_length_fn or token_length(samples[0])
        batch = collate(self.collate_fn, samples) if is_useful else self.collate_fn(samples)
        if isinstance(batch, MutableMapping):
            batch[_KEY] = _Carried(len(samples), samples if is_useful else None)
        return batch


def carry_samples(loader: Any, *, has_length_fn: bool) -> CollateFn | None:
    """Make the loader's batches carry their samples, if it can. Returns its own collate function if so."""
    inner = getattr(loader, "base_dataloader", loader)
    # A dispatcher broadcasts rank 0's batches, which must be all tensors.
    if isinstance(loader, DataLoaderDispatcher) or not isinstance(inner, DataLoader):
        return None
    if inner.batch_sampler is None:
        return None
    own = inner.collate_fn
    own = own.collate_fn if isinstance(own, _CarryingCollator) else own  # A subclass may keep its loader.
    inner.collate_fn = _CarryingCollator(own, has_length_fn)
    return own


@dataclass(eq=False)
class LoadedBatch:
    """One call of `training_step` by the Trainer's loop."""

    inputs: Any
    count: int
    """Its samples."""
    samples: list[Any] | None
    items: Any
    """The `num_items_in_batch` of the call."""
    accumulation: int
    """What the Trainer divides a mean loss by."""

    @classmethod
    def of(cls, inputs: Any, items: Any, accumulation: int) -> "LoadedBatch":
        """This takes the samples out of `inputs`."""
        if isinstance(inputs, MutableMapping) and (carried := inputs.pop(_KEY, None)):
            return cls(inputs, carried.count, carried.samples, items, accumulation)
        rows = next((len(each) for each in tensors_in(inputs) if each.dim()), 1)
        return cls(inputs, max(1, rows), None, items, accumulation)

    @cached_property
    def padded_length(self) -> int:
        return padded_length(self.inputs, self.count)

    @cached_property
    def labels(self) -> list[tuple[int, int, float]]:
        """For each sample: its targets, those after the first position, and its label if it has only one."""
        labels = self.inputs.get("labels") if isinstance(self.inputs, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.shape[:1] != (self.count,):
            return [(1, 1, 0)] * self.count
        if labels.dim() == 1:
            return [(int(each != IGNORED), 1, each) for each in labels.tolist()]
        is_target = (labels != IGNORED).flatten(1)
        counts = torch.stack([is_target.sum(1), is_target[:, 1:].sum(1)], dim=1).tolist()
        return [(whole, shifted, 0) for whole, shifted in counts]

    def unmasked_tokens(self) -> int | None:
        """The tokens that are not padding, if an attention mask says."""
        mask = self.inputs.get("attention_mask") if isinstance(self.inputs, Mapping) else None
        sequence = sequence_of(self.inputs)
        if isinstance(mask, torch.Tensor) and sequence is not None and mask.shape == sequence.shape:
            return int(mask.count_nonzero())
        return None

"""The batches that the Trainer's own loader makes, with the samples that they were collated from."""

import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from accelerate.data_loader import DataLoaderDispatcher
from torch.utils.data import DataLoader, get_worker_info

from dsbatch.data.collating import CollateFn, collate, padded_length, sequence_of, tensors_in
from dsbatch.data.masked_targets import IGNORED
from dsbatch.data.packing import packed, unpacked
from dsbatch.integrations.transformers.media import image_tokens_by_row, media_sizes
from dsbatch.monitor.user_state import is_unknown_code

_KEY = "dsbatch_samples"
_IS_LOOP_READING = ContextVar("is the Trainer's loop reading a batch", default=False)


def token_length(sample: Any) -> int | None:
    """The tokens that a sample takes in a batch by itself, or None if it is not tokenized."""
    if not isinstance(sample, Mapping):
        return None

    def length(*keys: str) -> int:
        return max(_last_dimension(sample.get(key)) for key in keys)

    if answer := length("chosen_ids", "rejected_ids", "chosen_input_ids", "rejected_input_ids"):
        return 2 * (length("prompt_ids", "prompt_input_ids") + answer)  # A preference pair takes two rows.
    return (length("input_ids") and length("input_ids", "labels")) or None


def has_text(batch: Any) -> bool:
    """True if it has rows of token ids or of a mask, which are shorter in a batch of shorter samples."""
    sequence = sequence_of(batch)
    return sequence is not None and sequence.dim() == 2 and not sequence.is_floating_point()


def padded_text_length(batch: Any, samples: int) -> int:
    """GRPO runs its prompts and its completions in one row. Without text, all of a sample's values count."""
    if isinstance(batch, Mapping) and batch.keys() >= {"prompt_ids", "completion_ids"}:
        return int(batch["prompt_ids"].shape[-1] + batch["completion_ids"].shape[-1])
    return padded_length(batch, samples)


def _last_dimension(value: Any) -> int:
    if isinstance(value, list | tuple):
        return len(value)
    return int(value.shape[-1]) if getattr(value, "ndim", 0) else 0


@dataclass
class Carried:
    """A batch's samples. It is no list, so that pinning and moving the batch leave it alone."""

    count: int
    samples: list[Any] | None
    has_lengths: bool

    def __reduce__(self) -> tuple[Any, ...]:
        """A loader worker would otherwise put each of the samples' tensors into shared memory."""
        try:
            return _arrived, (self.count, self.samples and packed(self.samples), self.has_lengths)
        except Exception:  # A sample's own `__reduce__` may raise anything.
            return _arrived, (self.count, None, self.has_lengths)


def _arrived(count: int, content: bytes | None, has_lengths: bool) -> Carried:
    try:
        return Carried(count, unpacked(content) if content else None, has_lengths)
    except Exception:
        return Carried(count, None, has_lengths)


@dataclass
class _CarryingCollator:
    collate_fn: CollateFn
    has_length_fn: bool

    def __call__(self, samples: list[Any]) -> Any:
        if type(samples) is not list or not samples or not (_IS_LOOP_READING.get() or get_worker_info()):
            return self.collate_fn(samples)
        batch = collate(self.collate_fn, samples)
        if isinstance(batch, MutableMapping):
            has_lengths = self.has_length_fn or bool(token_length(samples[0])) or has_text(batch)
            batch[_KEY] = Carried(len(samples), samples if has_lengths else None, has_lengths)
        return batch


def carry_samples(loader: Any, *, has_length_fn: bool) -> CollateFn | None:
    """Make the loader's batches carry their samples, if it can. Returns its own collate function if so.

    Only `next_with_samples` gets them. Any other reader of the loader gets plain batches.
    """
    inner = getattr(loader, "base_dataloader", loader)
    # A dispatcher broadcasts rank 0's batches, which must be all tensors.
    if isinstance(loader, DataLoaderDispatcher) or not isinstance(inner, DataLoader):
        return None
    # A loader's own `__iter__` may take each entry of a batch for a tensor.
    if inner.batch_sampler is None or is_unknown_code(type(loader).__iter__.__module__):
        return None
    own = inner.collate_fn
    if isinstance(own, _CarryingCollator):  # A subclass may keep its loader.
        own = own.collate_fn
    elif inner.num_workers:
        vars(inner)["_get_iterator"] = partial(_iterator_of, weakref.ref(inner))
    inner.collate_fn = _CarryingCollator(own, has_length_fn)
    return own


def next_with_samples(batches: Iterator[Any]) -> tuple[Any, Carried | None]:
    """The next batch as the user's collator made it, and its samples."""
    token = _IS_LOOP_READING.set(True)
    try:
        batch = next(batches)
    finally:
        _IS_LOOP_READING.reset(token)
    return batch, _take_samples(batch)


def _take_samples(batch: Any) -> Carried | None:
    return batch.pop(_KEY, None) if isinstance(batch, MutableMapping) else None


def _iterator_of(loader: Callable[[], Any]) -> Any:
    """A worker cannot know who will read its batch, so the samples are taken out when it arrives.

    The references are weak, as PyTorch ends the workers when the last reference to their iterator goes.
    """
    iterator = type(loader())._get_iterator(loader())
    reference = weakref.ref(iterator)

    def next_data() -> Any:
        batch = type(own := reference())._next_data(own)  # type: ignore[union-attr]
        if not _IS_LOOP_READING.get():
            _take_samples(batch)
        return batch

    iterator._next_data = next_data
    return iterator


def row_count(batch: Any) -> int:
    """The first dimension of the token ids, or else of the first tensor."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    tensors = [tokens] if isinstance(tokens, torch.Tensor) else tensors_in(batch)
    return next((len(each) for each in tensors if each.dim()), 1)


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
    has_lengths: bool = True
    """False if the dataset's samples have no length that dsbatch knows."""
    image_token: int | None = None

    @classmethod
    def of(
        cls, inputs: Any, carried: Carried | None, items: Any, accumulation: int, image_token: int | None
    ) -> "LoadedBatch":
        rows = max(1, row_count(inputs))
        batch = cls(inputs, rows, None, items, accumulation, image_token=image_token)
        if not carried:
            return batch
        batch.has_lengths = carried.has_lengths
        # With fewer rows than samples, the collator has dropped some, unless it has put them all in one row.
        if rows >= carried.count or (rows == 1 and _is_flattened(inputs, carried.samples or ())):
            batch.count = carried.count
            batch.samples = carried.samples
        return batch

    @cached_property
    def step_sizes(self) -> tuple[float, float]:
        """As in `LossReading`."""
        return 1.0 if self.items is None else float(self.items), self.accumulation

    @cached_property
    def padded_length(self) -> int:
        return padded_text_length(self.inputs, self.count) + math.ceil(float(self.media.mean()))

    @cached_property
    def media(self) -> np.ndarray:
        """By sample, the patches and frames beside its text."""
        return media_sizes(self.inputs if has_text(self.inputs) else None, self.count, self.image_token)

    @cached_property
    def has_image(self) -> np.ndarray:
        """By sample. It is true for none unless the model has a token for images."""
        by_row = image_tokens_by_row(self.inputs, self.image_token)
        return by_row > 0 if by_row is not None and len(by_row) == self.count else np.zeros(self.count, bool)

    @cached_property
    def text_lengths(self) -> list[int]:
        """By sample, without the padding that the attention mask or the labels show."""
        sequence = sequence_of(self.inputs)
        for key, padding in ("attention_mask", 0), ("labels", IGNORED):
            value = self.inputs.get(key)
            is_by_token = (
                isinstance(value, torch.Tensor) and sequence is not None and value.shape == sequence.shape
            )
            if is_by_token and len(value) % self.count == 0 and (not padding or value is sequence):
                by_row = (value != padding).flatten(1).sum(dim=1).view(-1, self.count)
                lengths: list[int] = (len(by_row) * by_row.amax(dim=0)).tolist()
                return lengths
        return [padded_text_length(self.inputs, self.count)] * self.count

    @cached_property
    def targets(self) -> list[tuple[int, int]]:
        """For each sample: its labels that are not -100, and those of them after the first position."""
        labels = self.inputs.get("labels") if isinstance(self.inputs, Mapping) else None
        if not isinstance(labels, torch.Tensor) or labels.shape[:1] != (self.count,):
            return [(1, 1)] * self.count
        if labels.dim() == 1:
            return [(int(each != IGNORED),) * 2 for each in labels.tolist()]
        is_target = (labels != IGNORED).flatten(1)
        return list(map(tuple, torch.stack([is_target.sum(1), is_target[:, 1:].sum(1)], dim=1).tolist()))

    def unmasked_tokens(self) -> int | None:
        """The tokens that are not padding, with the media, if an attention mask says."""
        mask = self.inputs.get("attention_mask") if isinstance(self.inputs, Mapping) else None
        sequence = sequence_of(self.inputs)
        if isinstance(mask, torch.Tensor) and sequence is not None and mask.shape == sequence.shape:
            return int(mask.count_nonzero() + self.media.sum())
        return None


def _is_flattened(inputs: Any, samples: Iterable[Any]) -> bool:
    """True if the batch has all the samples' tokens in one row."""
    tokens = inputs.get("input_ids")
    return isinstance(tokens, torch.Tensor) and tokens.numel() == sum(
        token_length(each) or 0 for each in samples
    )

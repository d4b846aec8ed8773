"""The two ways to form other micro-batches from a step's loaded batches: collate again, or take rows."""

import copy
import zlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cached_property
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import torch

from dsbatch.data.collating import CollateFn, collate, tensors_in
from dsbatch.data.randomness import seeded_randomness, state_checksums
from dsbatch.errors import one_line
from dsbatch.integrations.transformers.digests import NO_DIGEST, digests_of
from dsbatch.integrations.transformers.loading import LoadedBatch, row_count, token_length
from dsbatch.monitor.batch_dependence import has_packed_rows
from dsbatch.monitor.oom import Unproven
from dsbatch.monitor.sample_exchange import as_length
from dsbatch.monitor.user_state import GENERATORS, UserState

NO_TEXT = "the samples have no text whose length could be read. Give attach_trainer a length_fn"
_RANDOM = "the collator is random, or the batches are changed after it"


class OtherBatch(Unproven):
    """Collating again has not given the loaded samples. The message is a clause."""


class Rows:
    """A sample is a row of a loaded batch. It keeps that batch's padding, and stays on its rank."""

    can_move = False
    digests: Sequence[int] = ()
    can_split: bool
    samples: list[Any]
    lengths: list[float]
    shapes: list[int]
    """For each loaded batch, a number that is equal for those whose samples can share a micro-batch."""

    def __init__(self, loaded: Sequence[LoadedBatch], most_rows: int) -> None:
        """A batch of more than `most_rows` has several rows to a sample, as with preference pairs."""
        self.samples = [(batch.inputs, row) for batch in loaded for row in range(batch.count)]
        self.lengths = [batch.padded_length for batch in loaded for _ in range(batch.count)]
        self.is_packed = any(has_packed_rows(batch.inputs) for batch in loaded)
        has_rows = all(batch.count <= most_rows and _has_a_row_a_sample(batch) for batch in loaded)
        # Rows can have as many images as there are rows, and still not one each.
        has_own_images = all(batch.has_image.all() or not batch.has_image.any() for batch in loaded)
        self.can_split = has_rows and has_own_images and not self.is_packed
        self.shapes = [_shape_of(batch.inputs) if self.can_split else 0 for batch in loaded]

    def collated(self, samples: list[Any], digests: Sequence[int]) -> Any:
        runs = [list(run) for _, run in groupby(samples, key=lambda sample: id(sample[0]))]
        pieces = [(run[0][0], list(map(itemgetter(1), run))) for run in runs]
        batch = copy.copy(pieces[0][0])
        for key, value in pieces[0][0].items():
            if isinstance(value, torch.Tensor) and value.dim():
                batch[key] = torch.cat([inputs[key][rows] for inputs, rows in pieces])
            elif isinstance(value, list):
                batch[key] = [inputs[key][row] for inputs, rows in pieces for row in rows]
        return batch


class RawSamples:
    """The dataset's own samples, which any rank can collate in any grouping."""

    can_move = True

    def __init__(
        self,
        loaded: Sequence[LoadedBatch],
        collate_fn: CollateFn,
        length_fn: Callable[[Any], Any] | None,
        *,
        is_causal: bool,
    ) -> None:
        self._collate_fn, self._is_causal, self._loaded = collate_fn, is_causal, loaded
        self.samples = list(chain.from_iterable(batch.samples or () for batch in loaded))
        self.lengths = [length for batch in loaded for length in lengths_of(batch, length_fn)]
        self.shapes = [0] * len(loaded)

    @cached_property
    def digests(self) -> Sequence[int]:
        """By sample, as it was loaded."""
        by_batch = (self._digests_of(batch.inputs, batch.samples or []) for batch in self._loaded)
        return list(chain.from_iterable(by_batch))

    def collated(self, samples: list[Any], digests: Sequence[int]) -> Any:
        """Raises `OtherBatch` unless each sample is as it was in its loaded batch, but for its padding."""
        try:
            batch = collate(self._collate_fn, samples)
        except Exception as error:
            raise OtherBatch(f"the collator fails on other groups of samples ({one_line(error)})") from None
        if has_several_packed_rows(batch):
            raise OtherBatch("the samples are packed documents")
        if NO_DIGEST in digests or self._digests_of(batch, samples) != list(digests):
            raise OtherBatch(
                "the collator gives a sample other values in another batch, or padding that is on the left "
                "or has no attention_mask"
            )
        return batch

    def _digests_of(self, batch: Any, samples: list[Any]) -> list[int]:
        return digests_of(batch, samples, self._is_causal, self._loaded[0].image_token)


StepSamples = Rows | RawSamples


def lengths_of(batch: LoadedBatch, length_fn: Callable[[Any], Any] | None) -> list[float]:
    """Each sample's own length, or the batch's padded length if its samples are not known."""
    if not batch.samples:
        return [batch.padded_length] * batch.count
    if length_fn:
        return [as_length(length_fn(sample)) for sample in batch.samples]
    own = [token_length(sample) or 0 for sample in batch.samples]
    # The collator may tokenize the samples, and put an image's tokens into their text.
    has_own_lengths = all(own) and not batch.has_image.any()
    lengths: list[float] = (batch.media + (own if has_own_lengths else batch.text_lengths)).clip(1).tolist()
    return lengths


def has_several_packed_rows(batch: Any) -> bool:
    return row_count(batch) > 1 and has_packed_rows(batch)


def why_not_collated_again(batch: LoadedBatch, collate_fn: CollateFn | None) -> str | None:
    """A clause on why no step's samples can be collated again, or None."""
    if not collate_fn:
        return (
            "the loader hands over only collated batches. For a stream, "
            'accelerator_config={"dispatch_batches": False} lets each rank collate its own'
        )
    if not batch.has_lengths:
        return NO_TEXT
    if _has_own_generator(collate_fn):
        return _RANDOM
    if not batch.samples:
        return None
    random_states = state_checksums()
    collator_state = UserState(None, collate_fn)
    try:
        with seeded_randomness():
            again = collate(collate_fn, batch.samples)
            is_same = _are_equal(again, batch.inputs) and state_checksums() == random_states
    except Exception as error:
        return f"the samples cannot be collated again ({type(error).__name__})"
    finally:
        collator_state.restore()
    return None if is_same else _RANDOM


def _has_own_generator(collate_fn: CollateFn) -> bool:
    """One more call of such a collator would change all that it draws later."""
    state = getattr(getattr(collate_fn, "data_collator", collate_fn), "__dict__", {})
    return state.get("seed") is not None or any(isinstance(each, GENERATORS) for each in state.values())


def _are_equal(one: Any, other: Any) -> bool:
    if not isinstance(one, Mapping) or one.keys() != other.keys():
        return False
    ones, others = tensors_in(one), tensors_in({key: other[key] for key in one})
    return len(ones) == len(others) and all(
        torch.equal(a.cpu(), b.cpu()) for a, b in zip(ones, others, strict=True)
    )


def _has_a_row_a_sample(batch: LoadedBatch) -> bool:
    def fits(value: Any) -> bool:
        if isinstance(value, torch.Tensor):
            return value.shape[:1] in ((batch.count,), ())
        return (
            len(value) == batch.count
            if isinstance(value, list)
            else isinstance(value, int | float | str | None)
        )

    return isinstance(batch.inputs, MutableMapping) and all(map(fits, batch.inputs.values()))


def _shape_of(inputs: Mapping[str, Any]) -> int:
    def outline(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return value.shape[1:] if value.dim() else value.item()
        return isinstance(value, list) or value

    return zlib.crc32(repr({key: outline(value) for key, value in inputs.items()}).encode())

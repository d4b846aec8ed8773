"""The two ways to form other micro-batches from a step's loaded batches: collate again, or take rows."""

import copy
import random
import zlib
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from itertools import chain, groupby
from operator import itemgetter
from typing import Any

import numpy as np
import torch

from dsbatch.data.collating import CollateFn, collate, tensors_in
from dsbatch.data.packing import packed
from dsbatch.integrations.transformers.loading import LoadedBatch, token_length
from dsbatch.monitor.sample_exchange import as_length
from dsbatch.monitor.snapshot import random_state, set_random_state

_CPU = torch.device("cpu")
_GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_RANDOM = "the collator is random, or the batches are changed after it"


class Rows:
    """A sample is a row of a loaded batch. It keeps that batch's padding, and stays on its rank."""

    can_move = False
    can_split: bool
    samples: list[Any]
    lengths: list[float]
    shapes: list[int]
    """For each loaded batch, a number that is equal for those whose samples can share a micro-batch."""

    def __init__(self, loaded: Sequence[LoadedBatch], most_rows: int) -> None:
        """A batch of more than `most_rows` has several rows to a sample, as with preference pairs."""
        self.samples = [(batch.inputs, row) for batch in loaded for row in range(batch.count)]
        self.lengths = [batch.padded_length for batch in loaded for _ in range(batch.count)]
        self.can_split = all(batch.count <= most_rows and _has_a_row_a_sample(batch) for batch in loaded)
        self.shapes = [_shape_of(batch.inputs) if self.can_split else 0 for batch in loaded]

    def collated(self, samples: list[Any]) -> Any:
        runs = [list(run) for _, run in groupby(samples, key=lambda sample: id(sample[0]))]
        pieces = [(run[0][0], list(map(itemgetter(1), run))) for run in runs]
        batch = copy.copy(pieces[0][0])
        for key, value in pieces[0][0].items():
            if isinstance(value, torch.Tensor):
                batch[key] = torch.cat([inputs[key][rows] for inputs, rows in pieces])
            elif isinstance(value, list):
                batch[key] = [inputs[key][row] for inputs, rows in pieces for row in rows]
        return batch


class RawSamples:
    """The dataset's own samples, which any rank can collate in any grouping."""

    can_move = can_split = True

    def __init__(
        self, loaded: Sequence[LoadedBatch], collate_fn: CollateFn, length_fn: Callable[[Any], Any] | None
    ) -> None:
        self._collate_fn = collate_fn
        self.samples = list(chain.from_iterable(batch.samples or () for batch in loaded))
        self.lengths = [
            as_length(length_fn(each)) if length_fn else token_length(each) or 1 for each in self.samples
        ]
        self.shapes = [0] * len(loaded)

    def collated(self, samples: list[Any]) -> Any:
        return collate(self._collate_fn, samples)


StepSamples = Rows | RawSamples


def why_not_collated_again(batch: LoadedBatch, collate_fn: CollateFn | None) -> str | None:
    """None if collating the batch's samples again is known to give the same batch."""
    if not collate_fn:
        return (
            "the loader hands over only collated batches. For a stream, "
            'accelerator_config={"dispatch_batches": False} lets each rank collate its own'
        )
    if not batch.samples:
        return "the samples have no input_ids. Give attach_trainer a length_fn"
    if _has_own_generator(collate_fn):
        return _RANDOM
    before = random_state(_CPU)
    try:
        packed(batch.samples)
        again = collate(collate_fn, batch.samples)
        is_same = _are_equal(again, batch.inputs) and packed([random_state(_CPU)]) == packed([before])
    except Exception as error:
        return f"the samples cannot be collated again on another rank ({type(error).__name__})"
    finally:
        set_random_state(before, _CPU)
    return None if is_same else _RANDOM


def _has_own_generator(collate_fn: CollateFn) -> bool:
    """One more call of such a collator would change all that it draws later."""
    state = getattr(getattr(collate_fn, "data_collator", collate_fn), "__dict__", {})
    return state.get("seed") is not None or any(isinstance(each, _GENERATORS) for each in state.values())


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
            return value.shape[:1] == (batch.count,)
        return (
            len(value) == batch.count
            if isinstance(value, list)
            else isinstance(value, int | float | str | None)
        )

    return isinstance(batch.inputs, MutableMapping) and all(map(fits, batch.inputs.values()))


def _shape_of(inputs: Mapping[str, Any]) -> int:
    def outline(value: Any) -> Any:
        return value.shape[1:] if isinstance(value, torch.Tensor) else isinstance(value, list) or value

    return zlib.crc32(repr({key: outline(value) for key, value in inputs.items()}).encode())

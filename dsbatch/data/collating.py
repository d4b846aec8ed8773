"""From samples to a batch, and what a batch's shapes say about its memory."""

import copy
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.data import default_collate

from dsbatch.data.randomness import seeded_randomness
from dsbatch.errors import SettingError, one_line

CollateFn = Callable[[list[Any]], Any]


def stack(samples: list[Any]) -> Any:
    """PyTorch's default way to collate, with an error that says what to do about samples of uneven length."""
    try:
        return default_collate(samples)
    except RuntimeError as error:
        if not any(words in str(error) for words in ("equal size", "not resizable")):
            raise
        raise SettingError(
            f"The samples differ in shape ({one_line(error)}). Give a function that pads them to a batch: "
            'collate_fn for attach, or "collate" in a job.'
        ) from None


class CollateError(Exception):
    """A user's collate function raised an exception on a micro-batch of another size than the config's."""


@dataclass(frozen=True)
class CheckedCollate:
    """Tells a collate function's refusal of a size from an error in the dataset, also in a loader worker."""

    collate_fn: CollateFn
    usual_size: int

    def __call__(self, samples: list[Any]) -> Any:
        try:
            return self.collate_fn(samples)
        except Exception as error:
            if len(samples) == self.usual_size or isinstance(error, SettingError):
                raise
            raise CollateError(f"collate_fn fails on {len(samples)} samples ({one_line(error)})") from error


def can_pad(collate_fn: CollateFn | None) -> bool:
    """False for no function, and for a job's own where the job names none."""
    return bool(collate_fn and getattr(collate_fn, "can_pad", True))


def collate_seeded(collate_fn: CollateFn | None, samples: list[Any], key: tuple[int, ...]) -> Any:
    with seeded_randomness(hash(key) % 2**32):
        return collate(collate_fn, samples)


def collate(collate_fn: CollateFn | None, samples: list[Any]) -> Any:
    """A user's function gets copies, as it may pad in place, and a replay collates the samples again."""
    return collate_fn(list(map(_copied, samples))) if collate_fn else stack(samples)


def _copied(value: Any) -> Any:
    """Copy a sample's mappings and lists, and not its tensors."""
    if isinstance(value, MutableMapping):
        (own := copy.copy(value)).update({key: _copied(each) for key, each in value.items()})
        return own
    if type(value) in (list, tuple):
        is_flat = len(value) > 16 and isinstance(value[0], int | float)
        return type(value)(value if is_flat else map(_copied, value))
    return value


def pinned(batch: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.Tensor.pin_memory, batch)


def tensors_in(batch: Any) -> list[torch.Tensor]:
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return [each for each in leaves if isinstance(each, torch.Tensor)]


def sequence_of(batch: Any) -> torch.Tensor | None:
    """The tensor whose size stands for the batch's: its token ids or mask, or else its largest tensor."""
    tensors = tensors_in(batch)
    tokens = [
        each for each in tensors if each.dim() == 2 and each.shape[1] > 1 and not each.is_floating_point()
    ]
    return max(tokens or tensors, key=torch.Tensor.numel, default=None)


def padded_length(batch: Any, samples: int) -> int:
    sequence = sequence_of(batch)
    return 1 if sequence is None else max(1, -(-sequence.numel() // samples))

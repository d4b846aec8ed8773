"""The few things that all ranks do together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from dsbatch.errors import DsbatchError

_Value = TypeVar("_Value")


def gather(values: Sequence[float]) -> list[list[float]]:
    """Every rank's `values`: for each value, a list by rank."""
    own = torch.tensor(values, dtype=torch.float64, device=get_accelerator().current_device_name())
    rows = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(rows, own)
    return torch.stack(rows, dim=1).tolist()


def gather_objects(own: _Value) -> list[_Value]:
    found: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, own)
    return found


@contextmanager
def together() -> Iterator[None]:
    """Wait for all ranks to finish the block. If it fails on any, raise the first one's error on all."""
    failure = None
    try:
        yield
    except DsbatchError as error:
        failure = (str(error), error.exit_code)
    if first := next(filter(None, gather_objects(failure)), None):
        shared = DsbatchError(first[0])
        shared.exit_code = first[1]
        raise shared

"""The few things that all ranks do together."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from dsbatch.errors import DsbatchError


def gather(values: Sequence[float]) -> list[list[float]]:
    """Every rank's `values`: for each value, a list by rank."""
    own = torch.tensor(values, dtype=torch.float64, device=get_accelerator().current_device_name())
    rows = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(rows, own)
    return torch.stack(rows, dim=1).tolist()


@contextmanager
def together() -> Iterator[None]:
    """Wait for all ranks to finish the block. If it fails on any, raise the first one's error on all."""
    failure = None
    try:
        yield
    except DsbatchError as error:
        failure = (str(error), error.exit_code)
    failures: list[tuple[str, int] | None] = [None] * distributed.get_world_size()
    distributed.all_gather_object(failures, failure)
    if first := next(filter(None, failures), None):
        shared = DsbatchError(first[0])
        shared.exit_code = first[1]
        raise shared

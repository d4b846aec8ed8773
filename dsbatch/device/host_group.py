"""Collectives on the host's own data, over a gloo group beside the job's process group.

Under NCCL that data would go through the GPU. The host would then wait for the device, and an all-to-all
would connect every pair of GPUs, with buffers that take gigabytes outside PyTorch's allocator.
"""

import uuid
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import distributed
from torch._C._distributed_c10d import PrefixStore
from torch.distributed import distributed_c10d

from dsbatch.errors import one_line


class NotConnectedError(Exception):
    """Gloo could not connect all the ranks."""


class HostGroup:
    """Make it, and call each method, on all ranks.

    PyTorch does not know of this group, so making it neither involves other ranks nor renames the groups
    that the job makes later.
    """

    def __init__(
        self, rank: int, size: int, gather_objects: Callable[[Any], list[Any]], timeout: timedelta
    ) -> None:
        """`gather_objects` is the job's own all-gather. All ranks raise `NotConnectedError`, or none."""
        self._size = size
        name = gather_objects(uuid.uuid4().hex)[0]

        def connect(purpose: str, timeout: timedelta) -> Any:
            store = PrefixStore(f"dsbatch/{name}/{purpose}", distributed_c10d._get_default_store())
            return distributed.ProcessGroupGloo(store, rank, size, timeout)

        # A group has one timeout for connecting and for its collectives, so a first one finds out quickly.
        failure = None
        try:
            self._gloo = connect("trial", _connect_timeout(size))
        except (RuntimeError, AttributeError) as error:  # Some builds of PyTorch have no gloo.
            failure = one_line(error)
        if first := next(filter(None, gather_objects(failure)), None):
            raise NotConnectedError(first)
        self._gloo = connect("collectives", timeout)

    def all_gather(self, tensor: torch.Tensor) -> torch.Tensor:
        """The ranks' flat tensors, one after another."""
        gathered = tensor.new_empty(self._size * len(tensor))
        all_gather = getattr(self._gloo, "all_gather_single", None) or self._gloo._allgather_base
        all_gather(gathered, tensor).wait()
        return gathered

    def all_to_all(self, tensor: torch.Tensor, sent: Sequence[int], expected: Sequence[int]) -> torch.Tensor:
        """`sent` and `expected` have the number of elements that go to each rank, and come from each."""
        received = tensor.new_empty(sum(expected))
        all_to_all = getattr(self._gloo, "all_to_all_single", None) or self._gloo.alltoall_base
        all_to_all(received, tensor, expected, sent).wait()
        return received


def _connect_timeout(size: int) -> timedelta:
    """Gloo waits five times this long for a peer, while the ranks that have given up wait in a collective."""
    return timedelta(seconds=min(10 + size / 50, 60))

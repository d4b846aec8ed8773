"""The few things that all ranks do together."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import lru_cache
from typing import Any, TypeVar

import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from dsbatch.device.local_mesh import MAX_RANKS, LocalMesh
from dsbatch.errors import DsbatchError

LONGEST_WAIT = timedelta(hours=12)
_Value = TypeVar("_Value")


def gather(values: Sequence[float]) -> list[list[float]]:
    """Every rank's `values`: for each value, a list by rank. On one machine, no device takes part."""
    if mesh := _local_mesh(distributed.group.WORLD):
        return mesh.gather(values)
    own = torch.tensor(values, dtype=torch.float64, device=get_accelerator().current_device_name())
    rows = [torch.empty_like(own) for _ in range(distributed.get_world_size())]
    distributed.all_gather(rows, own)
    return torch.stack(rows, dim=1).tolist()


@lru_cache(1)
def _local_mesh(world: Any) -> LocalMesh | None:
    if distributed.get_world_size() == 1:
        return LocalMesh({}, 0, 0)
    if distributed.get_world_size() > MAX_RANKS:
        return None
    # The user may have raised the timeout, for work that only one rank does between steps.
    backend = world._get_backend(torch.device(get_accelerator().device_name()))
    options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)  # Wrapped in debug mode.
    timeout = getattr(options, "_timeout", LONGEST_WAIT)
    return LocalMesh.connect(distributed.get_rank(), gather_objects, timeout.total_seconds())


def gather_objects(own: _Value) -> list[_Value]:
    found: list[Any] = [None] * distributed.get_world_size()
    distributed.all_gather_object(found, own)
    return found


def barrier() -> None:
    """PyTorch warns at a barrier under NCCL that does not name its device."""
    is_cuda = get_accelerator().device_name() == "cuda"
    distributed.barrier(device_ids=[torch.cuda.current_device()] if is_cuda else None)


@contextmanager
def together(*, may_be_slow: bool = False) -> Iterator[None]:
    """Wait for all ranks to finish the block. If it fails on any, raise the first one's error on all.

    NCCL's watchdog ends a job in which a collective waits for ten minutes. So for a block that `may_be_slow`,
    the ranks first wait for each other in the rendezvous store, for up to `LONGEST_WAIT`.
    """
    key = f"dsbatch/{gather_objects(uuid.uuid4().hex)[0]}" if may_be_slow else None
    store, failure = distributed.distributed_c10d._get_default_store(), None
    try:
        yield
    except DsbatchError as error:
        failure = (str(error), error.exit_code)
    except BaseException:
        if key:  # The others go on to the collective, where they find this rank gone.
            store.set(f"{key}/done", "1")
        raise
    if key:
        if store.add(f"{key}/arrived", 1) == distributed.get_world_size():
            store.set(f"{key}/done", "1")
        store.wait([f"{key}/done"], LONGEST_WAIT)
    if first := next(filter(None, gather_objects(failure)), None):
        shared = DsbatchError(first[0])
        shared.exit_code = first[1]
        raise shared

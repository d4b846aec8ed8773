"""The private parts of torch that a trace needs. If one has changed, the user gets one sentence."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from dsbatch.errors import DsbatchError, one_line


@contextmanager
def private_calls() -> Iterator[None]:
    try:
        yield
    except (AttributeError, ImportError, TypeError, RuntimeError) as error:
        raise DsbatchError(
            f"The estimate needs a private call that is different in PyTorch {torch.__version__} "
            f"({one_line(error)}), so run it in an environment with PyTorch 2.14."
        ) from error


def storage_at(address: int, size: int) -> Any:
    return torch._C._construct_storage_from_data_pointer(address, torch.device("cpu"), size)


def finished_work() -> Any:
    """The handle of a collective that has nothing left to do, as the dispatcher returns it."""
    future: Any = torch.futures.Future()
    future.set_result(None)
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() >= 0


def join_fake_world(world_size: int) -> None:
    """Become rank 0 of a process group whose collectives return at once."""
    with private_calls():
        from torch.testing._internal.distributed.fake_pg import FakeStore

        torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())


def check_private_calls() -> None:
    with private_calls():
        storage_at(torch.zeros(1).data_ptr(), 0)
        finished_work()
        is_in_backward()

"""The few collectives that dsbatch runs itself. Their data is the host's, and stays off the device.

A few numbers go over Unix sockets where all ranks are on one machine, and everything else over gloo. Only if
gloo cannot connect the ranks do they use the job's own process group, and then for all-gathers alone.
"""

import atexit
import pickle
import time
import uuid
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import distributed

from dsbatch.device.host_group import HostGroup, NotConnectedError
from dsbatch.device.local_mesh import MAX_RANKS, LocalMesh
from dsbatch.errors import DsbatchError
from dsbatch.terminal import say

LONGEST_WAIT = timedelta(hours=12)
_Value = TypeVar("_Value")
_all_gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
_groups: dict[Hashable, "RankGroup"] = {}
"""None is ever dropped: a forked loader worker crashes if it collects a gloo group as garbage."""


class RankGroup:
    """A process group, and this rank's device in it. Call each method on all of its ranks."""

    def __init__(self, device: torch.device, group: Any) -> None:
        self.device, self._group = device, group
        self.rank: int = distributed.get_rank(group) if group else 0
        self.size: int = distributed.get_world_size(group) if group else 1
        if group:
            _pause_at_exit()

    @staticmethod
    def alone(device: torch.device) -> "RankGroup":
        """This process by itself, which needs no process group."""
        return RankGroup(device, None)

    @staticmethod
    def of(device: torch.device, group: Any = None) -> "RankGroup":
        """The ranks of the given group, or all ranks. Groups of the same ranks share their connections."""
        world = distributed.group.WORLD
        is_part = group is not None and distributed.get_world_size(group) < distributed.get_world_size()
        key = (
            torch.device(device),
            world,
            tuple(distributed.get_process_group_ranks(group) if is_part else ()),
        )
        if key not in _groups:
            _groups[key] = RankGroup(key[0], group if is_part else world)
        return _groups[key]

    def gather(self, values: Sequence[float]) -> list[list[float]]:
        """All-gather `values`, and return a list by rank for each."""
        if self._mesh:
            return self._mesh.gather(values)
        rows: list[list[float]] = self.gather_array(values).tolist()
        return rows

    def gather_array(self, values: Sequence[float]) -> np.ndarray:
        """As `gather`, with no Python object for each rank."""
        if self._mesh:
            return np.array(self._mesh.gather(values))
        return self._all_gather(torch.from_numpy(np.array(values, np.float64))).T

    def gather_objects(self, own: _Value) -> list[_Value]:
        message = pickle.dumps(own)
        if self.size == 1:
            return [pickle.loads(message)]
        longest = int(self._all_gather(torch.from_numpy(np.array([len(message)]))).max())
        # Unpickling ignores the padding.
        return [pickle.loads(row.data) for row in self._all_gather(_as_tensor(message.ljust(longest)))]

    def first_of_any(self, own: _Value | None) -> _Value | None:
        """The value of the lowest rank that has one, such as the cause of a failure, on all ranks."""
        return next(filter(None, self.gather_objects(own)), None)

    def exchange(self, messages: Sequence[bytes]) -> list[bytes]:
        """Send each rank its message, which must not be empty, and return those that the ranks sent here."""
        if not self._host:
            return [by_receiver[self.rank] for by_receiver in self.gather_objects(list(messages))]
        lengths = list(map(len, messages))
        one_each = [1] * self.size
        expected = self._host.all_to_all(torch.from_numpy(np.array(lengths)), one_each, one_each).tolist()
        received = self._host.all_to_all(_as_tensor(b"".join(messages)), lengths, expected)
        return [message.numpy().tobytes() for message in received.split(expected)]

    def new_key(self) -> str:
        """A new prefix for keys in the `rendezvous_store`, which is the same on all ranks."""
        return f"dsbatch/{self.gather_objects(uuid.uuid4().hex)[0]}"

    def agree(self, number: int) -> bool:
        return len(set(self.gather([number])[0])) == 1

    def barrier(self) -> None:
        """A barrier that names its device, because PyTorch warns under NCCL if it does not."""
        if self._group:
            devices = [self.device.index] if self.device.type == "cuda" else None
            distributed.barrier(self._group, device_ids=devices)

    def all_arrive(self, key: str, seconds: float) -> bool:
        """True if all ranks call this with the same new key in time. The others may be in a collective."""
        store, deadline = rendezvous_store(), time.monotonic() + seconds
        arrived = store.add(key, 1)
        while arrived < self.size and time.monotonic() < deadline:
            time.sleep(0.05)
            arrived = store.add(key, 0)
        return bool(arrived == self.size)

    def wait_until(self, is_done: Callable[[], bool], timeout: timedelta) -> None:
        """Wait for other ranks outside any collective. It raises if one on this machine ends meanwhile."""
        started_at = time.monotonic()
        while not is_done():
            waited_seconds = time.monotonic() - started_at
            if self._mesh and (rank := self._mesh.lost_peer()) is not None:
                raise RuntimeError(f"Rank {self.rank} waits for rank {rank}: Connection closed by peer.")
            if waited_seconds > timeout.total_seconds():
                raise RuntimeError(f"Rank {self.rank} has waited for {timeout}, and a rank has not answered.")
            time.sleep(min(1.0, 0.002 + waited_seconds / 10))

    @property
    def timeout(self) -> timedelta:
        """That of the group's collectives. The user may have raised it, for work that only one rank does."""
        backend = self._group._get_backend(self.device)
        options = getattr(getattr(backend, "wrapped_pg", backend), "options", None)  # Wrapped in debug mode.
        return getattr(options, "_timeout", LONGEST_WAIT)

    @contextmanager
    def together(self, *, may_be_slow: bool = False) -> Iterator[None]:
        """Wait for all ranks to finish the block. If any fails, raise the lowest such rank's error on all.

        NCCL's watchdog ends a job in which a collective waits for ten minutes. So after a block that
        `may_be_slow`, the ranks first wait for each other in the rendezvous store, for up to `LONGEST_WAIT`.
        """
        key = self.new_key() if may_be_slow else None
        if key:
            self.gather([0])  # All ranks must open the sockets that `wait_until` watches.
        store, failure = rendezvous_store(), None
        try:
            yield
        except DsbatchError as error:
            failure = (str(error), error.exit_code)
        except BaseException:
            if key:  # The other ranks go on to the collective, where they find that this one has ended.
                store.set(f"{key}/done", "1")
            raise
        if key:
            if store.add(f"{key}/arrived", 1) == self.size:
                store.set(f"{key}/done", "1")
            self.wait_until(lambda: store.check([f"{key}/done"]), LONGEST_WAIT)
        if first := self.first_of_any(failure):
            shared = DsbatchError(first[0])
            shared.exit_code = first[1]
            raise shared

    def _all_gather(self, tensor: torch.Tensor) -> np.ndarray:
        """A row for each rank's flat tensor."""
        if self._host:
            gathered = self._host.all_gather(tensor)
        else:
            gathered = tensor.new_empty(self.size * len(tensor), device=self.device)
            _all_gather(gathered, tensor.to(self.device), self._group)
        return gathered.cpu().numpy().reshape(self.size, -1)

    def _gather_objects_on_device(self, own: _Value) -> list[_Value]:
        found: list[Any] = [None] * self.size
        distributed.all_gather_object(found, own, self._group)
        return found

    @cached_property
    def _host(self) -> HostGroup | None:
        if not self._group:
            return None
        try:
            return HostGroup(self.rank, self.size, self._gather_objects_on_device, self.timeout)
        except NotConnectedError as error:
            if self.rank == 0:
                say(
                    f"dsbatch: gloo cannot connect the ranks ({error}), so the monitor's messages go through "
                    "the GPUs, which is slower. Set GLOO_SOCKET_IFNAME to an interface that joins the nodes.",
                    stderr=True,
                )
            return None

    @cached_property
    def _mesh(self) -> LocalMesh | None:
        if self.size == 1:
            return LocalMesh({}, 0, 0)
        if self.size > MAX_RANKS:
            return None
        return LocalMesh.connect(self.rank, self.gather_objects, self.timeout.total_seconds())


def rendezvous_store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def _as_tensor(message: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(message), dtype=torch.uint8)


@cache
def _pause_at_exit() -> None:
    """Give gloo's threads time to drop the last collective's tensors before Python shuts down.

    They need the GIL for that, and a thread that asks for it too late aborts the process (pytorch#190489).
    `destroy_process_group` does not join them while DeepSpeed or `_groups` still holds the group.
    """
    atexit.register(time.sleep, 0.1)

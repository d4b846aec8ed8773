"""A log of the collectives that a rank issues in a step, from which another rank can repeat them."""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import distributed

from dsbatch.errors import OutOfMemoryError

# Methods of `ProcessGroup`, which every Python caller goes through. Each PyTorch has only some of the names.
_SYMMETRIC = (
    *("allreduce", "allreduce_coalesced", "reduce", "broadcast", "barrier"),
    *("allgather", "allgather_coalesced", "_allgather_base", "allgather_into_tensor_coalesced"),
    *("all_gather_single", "all_gather_single_coalesced"),
    *("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_tensor_coalesced"),
    *("reduce_scatter_single", "reduce_scatter_single_coalesced"),
)
_ASYMMETRIC = (
    *("alltoall", "alltoall_base", "all_to_all_single", "send", "recv", "recv_anysource"),
    *("gather", "gather_single", "gather_into_tensor", "scatter"),
)
"""Each rank passes other arguments to these, so one rank's call does not say what another must pass."""


class Stopped(BaseException):
    """Another rank has dropped the step. A model's `except Exception` must not catch this."""


class _TensorOutline(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool


class _Options(NamedTuple):
    """The options of a collective, which cannot be pickled themselves."""

    kind: Any
    fields: dict[str, Any]


class Collective(NamedTuple):
    position: int
    """In the log. Ranks run the same code, so this orders the collectives of different groups."""
    group: str
    number: int
    """How many collectives the group had before it in this step."""
    method: str
    arguments: list[Any]


class CollectiveLog:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._entries: list[Collective] = []
        self._issued: Counter[str] = Counter()
        self.is_stopped = False

    @contextmanager
    def recording(self) -> Iterator[None]:
        owner = distributed.ProcessGroup
        stock = {name: vars(owner)[name] for name in (*_SYMMETRIC, *_ASYMMETRIC) if name in vars(owner)}
        for name in stock:
            setattr(owner, name, self._logged(name, getattr(owner, name)))
        try:
            yield
        finally:
            for name, method in stock.items():
                setattr(owner, name, method)

    def stop(self) -> list[Collective]:
        """Make any further collective raise `Stopped`, and return the log. Any thread may call it."""
        with self._lock:
            self.is_stopped = True
        return [each._replace(arguments=list(map(_portable, each.arguments))) for each in self._entries]

    def catch_up(self, logs: Sequence[Sequence[Collective]], device: torch.device) -> None:
        """Issue, with zeros, each collective of this rank's groups that only other ranks have issued."""
        groups = _groups_by_name()
        for each in sorted((each for log in logs for each in log), key=attrgetter("position")):
            if each.group not in groups or each.number < self._issued[each.group]:
                continue
            if each.method in _ASYMMETRIC:
                raise OutOfMemoryError(
                    f"A rank ran out of memory while another was in {each.method}, which dsbatch cannot "
                    "complete for it. Start again from a checkpoint, with a smaller micro-batch."
                )
            arguments = [_rebuilt(argument, device) for argument in each.arguments]
            if (work := getattr(groups[each.group], each.method)(*arguments)) is not None:
                work.wait()
            if device.type == "cuda":  # Otherwise the zeros of all the collectives are in memory at once.
                torch.cuda.synchronize(device)
            self._issued[each.group] += 1

    def _logged(self, method: str, stock: Callable[..., Any]) -> Callable[..., Any]:
        def logged(group: Any, *args: Any, **kwargs: Any) -> Any:
            name = group.group_name
            arguments = (
                [] if method in _ASYMMETRIC else [_outline(each) for each in (*args, *kwargs.values())]
            )
            with self._lock:
                if self.is_stopped:
                    raise Stopped
                self._entries.append(
                    Collective(len(self._entries), name, self._issued[name], method, arguments)
                )
            work = stock(group, *args, **kwargs)
            self._issued[name] += 1  # If the call itself runs out of memory, `catch_up` repeats it.
            return work

        return logged


def _groups_by_name() -> dict[str, Any]:
    return {name: group for group, name in distributed.distributed_c10d._world.pg_names.items()}


def _outline(argument: Any) -> Any:
    if isinstance(argument, torch.Tensor):
        return _TensorOutline(tuple(argument.shape), argument.dtype, argument.is_cpu)
    return list(map(_outline, argument)) if isinstance(argument, list | tuple) else argument


def _portable(argument: Any) -> Any:
    if not type(argument).__name__.endswith("Options"):
        return argument
    names = ("reduceOp", "rootRank", "rootTensor")
    return _Options(
        type(argument), {name: getattr(argument, name) for name in names if hasattr(argument, name)}
    )


def _rebuilt(argument: Any, device: torch.device) -> Any:
    if isinstance(argument, _TensorOutline):
        return torch.zeros(
            argument.shape, dtype=argument.dtype, device="cpu" if argument.is_on_host else device
        )
    if isinstance(argument, _Options):
        options = argument.kind()
        for name, value in argument.fields.items():
            setattr(options, name, value)
        return options
    return [_rebuilt(each, device) for each in argument] if isinstance(argument, list) else argument

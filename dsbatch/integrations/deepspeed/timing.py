"""Putting a timer on an engine's parts, for the length of a step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from deepspeed.comm import comm
from deepspeed.runtime.pipe import schedule
from torch import cuda

from dsbatch.device.timer import StepTimer
from dsbatch.integrations.deepspeed.deferring import WeightGradients
from dsbatch.overrides import override

_INSTRUCTIONS = {
    schedule.LoadMicroBatch: "compute",
    schedule.ForwardPass: "compute",
    schedule.BackwardPass: "compute",
    WeightGradients: "compute",
    schedule.SendActivation: "next",
    schedule.RecvGrad: "next",
    schedule.RecvActivation: "previous",
    schedule.SendGrad: "previous",
    schedule.ReduceGrads: "collectives",
}
_METHODS = {"allreduce_gradients": "collectives", "_take_model_step": "optimizer"}
_COLLECTIVES = (
    *("all_reduce", "all_reduce_coalesced", "reduce", "reduce_scatter", "reduce_scatter_tensor", "broadcast"),
    *("all_gather", "all_gather_into_tensor", "all_gather_coalesced", "all_to_all_single", "all_to_all"),
)
_FEW = 16
"""A collective of at most this many elements, such as a norm or a loss, is all waiting: it counts as idle."""


@contextmanager
def timing(engine: Any, timer: StepTimer) -> Iterator[None]:
    with ExitStack() as stack:
        side_streams = stack.enter_context(SideStreamWaits(timer))
        for name, part in _METHODS.items():
            override(stack, engine, **{name: timer.timed(part, getattr(engine, name))})
        for name in (name for name in _COLLECTIVES if hasattr(comm.cdb, name)):
            timed_call = _collective(timer, side_streams, getattr(comm.cdb, name))
            override(stack, comm.cdb, **{name: timed_call})
        if stock := getattr(engine, "_INSTRUCTION_MAP", None):
            timed = {
                kind: timer.timed(part, stock[kind]) for kind, part in _INSTRUCTIONS.items() if kind in stock
            }
            override(stack, engine, _INSTRUCTION_MAP=stock | timed)
        yield


class SideStreamWaits(ExitStack):
    """Times the waits for collectives that ZeRO runs on side streams with `overlap_comm`.

    ZeRO waits for them during forward and backward. The timer sees only the training stream, where such a
    collective takes no time and the wait looks like compute. So from the first collective on a side stream,
    each wait counts as communication. That is the time for which the training stream is stalled:
    communication that overlaps with compute costs the step nothing.
    """

    def __init__(self, timer: StepTimer) -> None:
        super().__init__()
        self._timer, self._is_needless = timer, not timer.is_cuda

    def note_collective(self) -> None:
        if self._is_needless or cuda.current_stream() == self._timer.stream:
            return
        self._is_needless = True
        for owner in (cuda, cuda.Stream, cuda.Event):
            self.enter_context(patch.object(owner, "synchronize", self._timed(owner.synchronize)))
        # wait_stream calls wait_event. If a side stream is the one that waits, no time passes on the training
        # stream.
        self.enter_context(patch.object(cuda.Stream, "wait_event", self._timed(cuda.Stream.wait_event)))

    def _timed(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        timer = self._timer

        def timed(*args: Any, **kwargs: Any) -> Any:
            return timer.run("collectives" if timer.part == "compute" else timer.part, wait, *args, **kwargs)

        return timed


def _collective(
    timer: StepTimer, side_streams: SideStreamWaits, stock: Callable[..., Any]
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        side_streams.note_collective()
        first = next(iter((*args, *kwargs.values())))
        part = "idle" if hasattr(first, "numel") and first.numel() <= _FEW else "collectives"
        handle = timer.run(part, stock, *args, **kwargs)
        return _Handle(handle, timer, part) if hasattr(handle, "wait") else handle

    return call


class _Handle:
    """Wraps the handle of an asynchronous collective, such as ZeRO 3's, so that its `wait` is timed."""

    def __init__(self, handle: Any, timer: StepTimer, part: str) -> None:
        self._handle, self.wait = handle, timer.timed(part, handle.wait)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

"""Putting a timer on an engine's parts, for the length of a step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from deepspeed.comm import comm
from deepspeed.runtime.pipe import schedule
from torch import cuda

from dsbatch.device.timer import StepTimer

_INSTRUCTIONS = {
    schedule.LoadMicroBatch: "compute",
    schedule.ForwardPass: "compute",
    schedule.BackwardPass: "compute",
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
"""An exchange of so few numbers, such as a norm or a loss, takes only the wait for the last rank."""


@contextmanager
def timing(engine: Any, watch: StepTimer) -> Iterator[None]:
    with ExitStack() as stack:
        side_streams = stack.enter_context(SideStreamWaits(watch))
        for name, part in _METHODS.items():
            stack.enter_context(_replaced(engine, name, watch.timed(part, getattr(engine, name))))
        for name in (name for name in _COLLECTIVES if hasattr(comm.cdb, name)):
            timed_call = _collective(watch, side_streams, getattr(comm.cdb, name))
            stack.enter_context(_replaced(comm.cdb, name, timed_call))
        if stock := getattr(engine, "_INSTRUCTION_MAP", None):
            timed = {kind: watch.timed(part, stock[kind]) for kind, part in _INSTRUCTIONS.items()}
            stack.enter_context(_replaced(engine, "_INSTRUCTION_MAP", stock | timed))
        yield


@contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = vars(owner)
    usual = {name: own[name]} if name in own else {}
    own[name] = value
    try:
        yield
    finally:
        del own[name]
        own.update(usual)


class SideStreamWaits(ExitStack):
    """With `overlap_comm`, ZeRO runs collectives on streams of its own, and waits for them inside the passes.

    The timer sees only the training's stream, where such a collective takes no time and the wait looks
    like compute. So from the first collective on a side stream, each wait counts as communication. That is
    the time for which the training's stream stands still: what overlaps with compute costs the step nothing.
    """

    def __init__(self, watch: StepTimer) -> None:
        super().__init__()
        self._watch, self._is_needless = watch, not watch.is_cuda

    def note_collective(self) -> None:
        if self._is_needless or cuda.current_stream() == self._watch.stream:
            return
        self._is_needless = True
        for owner in (cuda, cuda.Stream, cuda.Event):
            self.enter_context(patch.object(owner, "synchronize", self._timed(owner.synchronize)))
        # wait_stream ends in this. Where a side stream waits, no time passes on the training's.
        self.enter_context(patch.object(cuda.Stream, "wait_event", self._timed(cuda.Stream.wait_event)))

    def _timed(self, wait: Callable[..., Any]) -> Callable[..., Any]:
        watch = self._watch

        def timed(*args: Any, **kwargs: Any) -> Any:
            return watch.run("collectives" if watch.part == "compute" else watch.part, wait, *args, **kwargs)

        return timed


def _collective(
    watch: StepTimer, side_streams: SideStreamWaits, stock: Callable[..., Any]
) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        side_streams.note_collective()
        first = next(iter((*args, *kwargs.values())))
        part = "idle" if hasattr(first, "numel") and first.numel() <= _FEW else "collectives"
        handle = watch.run(part, stock, *args, **kwargs)
        return _Handle(handle, watch, part) if hasattr(handle, "wait") else handle

    return call


class _Handle:
    """Of an exchange that goes on in the background, as ZeRO 3's do."""

    def __init__(self, handle: Any, watch: StepTimer, part: str) -> None:
        self._handle, self.wait = handle, watch.timed(part, handle.wait)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

"""Putting a stopwatch on an engine's parts, for the length of a step."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from deepspeed.comm import comm
from deepspeed.runtime.pipe import schedule

from dsbatch.runtime.stopwatch import Stopwatch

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
def timing(engine: Any, watch: Stopwatch) -> Iterator[None]:
    with ExitStack() as stack:
        for name, part in _METHODS.items():
            stack.enter_context(_replaced(engine, name, watch.timed(part, getattr(engine, name))))
        for name in (name for name in _COLLECTIVES if hasattr(comm.cdb, name)):
            stack.enter_context(_replaced(comm.cdb, name, _collective(watch, getattr(comm.cdb, name))))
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


def _collective(watch: Stopwatch, stock: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        first = next(iter((*args, *kwargs.values())))
        part = "idle" if hasattr(first, "numel") and first.numel() <= _FEW else "collectives"
        handle = watch.run(part, stock, *args, **kwargs)
        return _Handle(handle, watch, part) if hasattr(handle, "wait") else handle

    return call


class _Handle:
    """Of an exchange that goes on in the background, as ZeRO 3's do."""

    def __init__(self, handle: Any, watch: Stopwatch, part: str) -> None:
        self._handle, self.wait = handle, watch.timed(part, handle.wait)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)

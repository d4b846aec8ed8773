"""Dropping a step on all ranks when one runs out of memory, before any gradient is reduced."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from deepspeed.runtime.pipe import p2p, schedule
from torch.utils._pytree import tree_leaves, tree_map_only

from dsbatch.errors import is_out_of_memory
from dsbatch.runtime.collectives import gather

_Handler = Callable[..., None]


class DroppedStep(Exception):
    """Raised on all ranks at once."""

    def __init__(self, rank: int) -> None:
        self.rank = rank
        """The first that ran out of memory."""


def runs_out(work: Callable[[], object]) -> bool:
    """Do the work. By the return, the error is gone, and with it the tensors that its frames held."""
    try:
        work()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return True
    return False


def vote(has_failed: bool) -> None:
    [failures] = gather([has_failed])
    if any(failures):
        raise DroppedStep(failures.index(1))


def drop_gradients(engine: Any) -> None:
    """And all else that a pass, cut off anywhere, leaves in the engine."""
    engine.zero_grad()
    engine.optimizer.zero_grad()
    engine.losses, engine._running_engine_backward = None, False
    if hooks := getattr(engine.optimizer, "_backward_hook_state", None):
        hooks.backward_active_depth = 0
        hooks.reset_for_new_step()
    for timer in engine.timers.timers.values():
        timer.reset()
    gc.collect()


class PipelineGuard:
    """One training step of one stage.

    A stage that has failed computes nothing more, but makes every send and receive of the schedule, so that
    its neighbours come to the vote too. Where shapes are announced, it sends a lone int8 in place of its
    output, which tells the next stage to stop computing as well.
    """

    def __init__(self, engine: Any) -> None:
        """The engine must have announced no shapes yet."""
        self._engine = engine
        self._announced: Any = None
        self._has_failed = self._is_idle = False
        # By buffer, and as tensors without storage: what went to the next stage, and came from the previous.
        self._sent: dict[int, Any] = {}
        self._received: dict[int, Any] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        wrappers: dict[Any, _Handler] = {
            schedule.LoadMicroBatch: self._compute,
            schedule.ForwardPass: self._compute,
            schedule.BackwardPass: self._compute,
            schedule.SendActivation: self._send_activation,
            schedule.RecvActivation: self._receive_activation,
            schedule.SendGrad: self._send_gradient,
            schedule.RecvGrad: self._receive_gradient,
            schedule.ReduceTiedGrads: self._vote,
        }
        stock = self._engine._INSTRUCTION_MAP
        self._engine._INSTRUCTION_MAP = stock | {
            kind: partial(wrap, stock[kind]) for kind, wrap in wrappers.items()
        }
        try:
            yield
        finally:
            self._engine._INSTRUCTION_MAP = stock

    def _compute(self, stock: _Handler, engine: Any, buffer_id: int) -> None:
        if not self._is_idle and runs_out(lambda: stock(engine, buffer_id)):
            self._has_failed = True
            self._go_idle()

    def _go_idle(self) -> None:
        engine, self._is_idle = self._engine, True
        for slots in engine.pipe_buffers.values():
            slots[:] = [None] * len(slots)
        engine.loss = torch.zeros((), device=engine.device)
        drop_gradients(engine)

    def _send_activation(self, stock: _Handler, engine: Any, buffer_id: int) -> None:
        outputs = engine.pipe_buffers["outputs"]
        if self._is_idle and (engine.dynamic_shape or engine.first_output_send):
            outputs[buffer_id] = torch.zeros((), dtype=torch.int8, device=engine.device)
        elif self._is_idle:
            outputs[buffer_id] = tree_map_only(torch.Tensor, self._zeros, self._announced)
        self._announced = self._sent[buffer_id] = _outline(outputs[buffer_id])
        stock(engine, buffer_id)
        if self._is_idle:
            outputs[buffer_id] = None

    def _receive_activation(self, stock: _Handler, engine: Any, buffer_id: int) -> None:
        stock(engine, buffer_id)
        came = self._received[buffer_id] = _outline(engine.pipe_buffers["inputs"][buffer_id])
        if self._is_idle:
            engine.pipe_buffers["inputs"][buffer_id] = None
        elif _is_signal(came):
            self._go_idle()

    def _send_gradient(self, stock: _Handler, engine: Any, buffer_id: int) -> None:
        if not self._is_idle:
            stock(engine, buffer_id)
            return
        for like in _floats(self._received[buffer_id]):
            p2p.send(self._zeros(like), engine.prev_stage)

    def _receive_gradient(self, stock: _Handler, engine: Any, buffer_id: int) -> None:
        if not self._is_idle:
            stock(engine, buffer_id)
            return
        for like in _floats(self._sent[buffer_id]):
            p2p.recv(self._zeros(like), engine.next_stage)

    def _vote(self, stock: _Handler, engine: Any) -> None:
        vote(self._has_failed)
        stock(engine)

    def _zeros(self, like: torch.Tensor) -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._engine.device)


def _outline(value: Any) -> Any:
    return tree_map_only(torch.Tensor, lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), value)


def _floats(value: Any) -> list[torch.Tensor]:
    return [tensor for tensor in tree_leaves(value) if tensor.is_floating_point()]


def _is_signal(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() == 0 and value.dtype == torch.int8

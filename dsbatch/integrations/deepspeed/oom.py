"""Dropping a pipeline's step on all ranks when one runs out of memory, before any gradient is reduced."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from deepspeed.runtime.pipe import p2p, schedule

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError
from dsbatch.integrations.deepspeed.deferring import WeightGradients
from dsbatch.integrations.deepspeed.gradients import drop_gradients
from dsbatch.monitor.oom import raises_oom, vote

_Handler = Callable[..., None]


class PipelineGuard:
    """Lets a pipeline stage drop a training step after an OOM error, without a deadlock.

    A stage that has failed computes nothing more, but still makes every send and receive of the schedule, so
    that its neighbours reach the vote too. If shapes are sent with the tensors, it sends a single int8 in
    place of its output, which tells the next stage to stop computing as well.
    """

    def __init__(self, engine: Any, ranks: RankGroup) -> None:
        self._engine, self._ranks = engine, ranks
        self._announced: Any = None
        self._outputs_of_last_step: Any = None
        self._limit: AbstractContextManager[None] = nullcontext()
        self._has_failed = self._is_idle = False
        # By buffer id, the shapes and dtypes that were sent to the next stage, and received from the previous
        # one.
        self._sent: dict[int, Any] = {}
        self._received: dict[int, Any] = {}

    @property
    def knows_the_shapes(self) -> bool:
        """False once another schedule, such as an evaluation, has run: each makes a new `fwd_outputs`."""
        return self._outputs_of_last_step is getattr(self._engine, "fwd_outputs", ())

    @contextmanager
    def installed(self, memory_limit: AbstractContextManager[None]) -> Iterator[None]:
        """Guard one step. Unless `knows_the_shapes`, the engine must be about to send its shapes again."""
        self._limit, self._has_failed, self._is_idle = memory_limit, False, False
        wrappers: dict[Any, _Handler] = {
            schedule.LoadMicroBatch: self._compute,
            schedule.ForwardPass: self._compute,
            schedule.BackwardPass: self._compute,
            WeightGradients: self._compute,
            schedule.SendActivation: self._send_activation,
            schedule.RecvActivation: self._receive_activation,
            schedule.SendGrad: self._send_gradient,
            schedule.RecvGrad: self._receive_gradient,
            schedule.ReduceTiedGrads: self._vote,
        }
        stock = self._engine._INSTRUCTION_MAP
        self._engine._INSTRUCTION_MAP = stock | {
            kind: partial(wrap, stock[kind]) for kind, wrap in wrappers.items() if kind in stock
        }
        try:
            yield
            self._outputs_of_last_step = self._engine.fwd_outputs
        finally:
            self._engine._INSTRUCTION_MAP = stock

    def _compute(self, stock: _Handler, engine: Any, **arguments: int) -> None:
        if self._is_idle:
            return
        with self._limit:
            self._has_failed = raises_oom(lambda: stock(engine, **arguments))
        if self._has_failed:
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
            outputs[buffer_id] = self._zeros_like(self._announced)
        outline = _outline(outputs[buffer_id])
        if outline != self._announced and not (engine.dynamic_shape or engine.first_output_send):
            raise SettingError(
                f"The output of stage {engine.stage_id} has a shape that the next stage does not expect. "
                "Call engine.reset_activation_shape() first, or give PipelineModule dynamic_shape=True."
            )
        self._announced = self._sent[buffer_id] = outline
        stock(engine, buffer_id)
        if self._is_idle:
            outputs[buffer_id] = None

    def _receive_activation(self, stock: _Handler, engine: Any, buffer_id: int) -> None:
        stock(engine, buffer_id)
        came = self._received[buffer_id] = _outline(engine.pipe_buffers["inputs"][buffer_id])
        if self._is_idle:
            engine.pipe_buffers["inputs"][buffer_id] = None
        elif came == _SIGNAL:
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
        vote(self._ranks, self._has_failed)
        stock(engine)

    def _zeros(self, like: "_Form") -> torch.Tensor:
        return torch.zeros(like.shape, dtype=like.dtype, device=self._engine.device)

    def _zeros_like(self, outline: "_Outline") -> Any:
        return self._zeros(outline) if isinstance(outline, _Form) else tuple(map(self._zeros, outline))


class _Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


_Outline = _Form | list[_Form]
"""The shapes and dtypes of what two stages exchange, which is a tensor or a tuple of tensors."""
_SIGNAL = _Form((), torch.int8)


def _outline(value: Any) -> _Outline:
    if isinstance(value, torch.Tensor):
        return _Form(value.shape, value.dtype)
    return [_Form(each.shape, each.dtype) for each in value if isinstance(each, torch.Tensor)]


def _floats(outline: _Outline) -> list[_Form]:
    return [
        each
        for each in ([outline] if isinstance(outline, _Form) else outline)
        if each.dtype.is_floating_point
    ]

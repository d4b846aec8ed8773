"""Forward and backward passes of a plain engine that all ranks can drop."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from dsbatch.device.collectives import RankGroup
from dsbatch.device.timer import StepTimer
from dsbatch.errors import DsbatchError, is_out_of_memory, one_line
from dsbatch.integrations.deepspeed.compat import can_drop_a_step
from dsbatch.integrations.deepspeed.gradients import drop_gradients
from dsbatch.integrations.deepspeed.released_weights import ReleasedWeightWatch
from dsbatch.models.checkpointing import is_transformers_layer
from dsbatch.models.dropout import WithoutDropout
from dsbatch.models.precision import AutocastWatch, without_tf32
from dsbatch.monitor.oom import DroppedStep, Unproven
from dsbatch.monitor.shared_path import SharedPath
from dsbatch.monitor.step_guard import StepGuard
from dsbatch.overrides import override
from dsbatch.policy.loss_kinds import ANY_SIZE
from dsbatch.policy.loss_laws import FP32, FP32_ON_GPU, HALF, Tolerance

_MODULE_EVENTS = (
    "pre_sub_module_forward_function",
    "post_sub_module_forward_function",
    "pre_sub_module_backward_function",
)
"""Where ZeRO 3 may gather a module's weights, or has just ended a module."""


class FailedPass(Unproven):
    """The user's code raised an exception in a micro-batch that dsbatch had formed."""


class EngineGuard:
    """Make it, and call its methods, on all ranks."""

    def __init__(self, engine: Any, ranks: RankGroup, timer: StepTimer) -> None:
        self._engine, self._ranks, self._timer = engine, ranks, timer
        self.tolerance = tolerance_of(engine)
        """The error that rounding may cause in the losses of a probe."""
        self.can_drop = all(ranks.gather([can_drop_a_step(engine)])[0])
        self.released_weights = ReleasedWeightWatch(engine)
        self._guard = StepGuard(ranks)
        self._path = SharedPath(ranks)
        self._probe_path = SharedPath(ranks)
        self._numbers = {id(each): number for number, each in enumerate(engine.module.parameters())}
        self.needs_one_path = bool(engine.zero_optimization() and engine.dp_world_size > 1)

    def run(self, passes: Callable[[], None]) -> None:
        """As `StepGuard.run`. If the engine cannot drop a step, a finding ends the job before it can hang."""
        if self.can_drop:
            self._guard.run(passes, partial(drop_gradients, self._engine), partial(self._timer.run, "idle"))
            return
        try:
            passes()
        except Unproven as unproven:
            raise DsbatchError(f"This engine cannot take a step again, and {unproven}") from unproven

    def commit(self) -> None:
        if self.can_drop:
            self._guard.commit()

    def forget_path(self) -> None:
        self._path.forget()

    def select_path(self, name: str) -> None:
        self._path.select(name)

    def on_one_path(self, is_needed: bool = True) -> AbstractContextManager[Callable[[], None]]:
        """Raises `OtherPath` before the ranks' collectives can differ. Call its value after each backward."""
        return self._following(self._path) if is_needed else nullcontext(lambda: None)

    def probe(self, passes: list[Callable[[], None]]) -> None:
        """Run forward passes with no dropout and no TF32, and leave the engine ready for a step."""
        engine = self._engine

        def forward() -> None:
            with errors_as_findings(), self._following(self._probe_path) as end:
                for one in passes:
                    one()
                    end()

        self._probe_path.forget()
        watch = AutocastWatch()
        try:
            with _evaluating_layers(engine), WithoutDropout(), without_tf32(), watch:
                self.run(forward)
        except DroppedStep:
            drop_gradients(engine)
            raise
        if engine.zero_optimization_stage() == 3:  # It has counted modules for a backward that never comes.
            drop_gradients(engine)
        if any(self._ranks.gather([watch.has_seen_autocast])[0]):
            self.tolerance = HALF

    @contextmanager
    def _following(self, path: SharedPath) -> Iterator[Callable[[], None]]:
        engine, optimizer = self._engine, self._engine.optimizer
        if not self.needs_one_path:
            yield lambda: None
            return

        def reporting(stock: Callable[..., Any], event: Callable[..., str]) -> Callable[..., Any]:
            def call(*args: Any, **kwargs: Any) -> Any:
                path.reach(event(*args))
                return stock(*args, **kwargs)

            return call

        is_stage_3 = engine.zero_optimization_stage() == 3
        on_gradient = "reduce_ready_partitions_and_remove_grads" if is_stage_3 else "process_gradients"
        with ExitStack() as undo:
            if hasattr(optimizer, on_gradient):  # BF16_Optimizer reduces whole buffers, in any order.
                reported = reporting(getattr(optimizer, on_gradient), self._gradient_event)
                override(undo, optimizer, **{on_gradient: reported})
            override(
                undo, engine, allreduce_gradients=reporting(engine.allreduce_gradients, lambda *_: "reduce")
            )
            for name in _MODULE_EVENTS if is_stage_3 else ():  # On the class, to cover a reference model.
                reported = reporting(getattr(DeepSpeedZeRoOffload, name), partial(_module_event, name))
                undo.enter_context(patch.object(DeepSpeedZeRoOffload, name, reported))
            path.begin()
            yield path.end

    def _gradient_event(self, parameter: torch.Tensor, *_: Any) -> str:
        return f"gradient {self._numbers.get(id(parameter))}"


@contextmanager
def errors_as_findings() -> Iterator[None]:
    """For micro-batches that the unmodified job would not have run. An OOM stays an OOM."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise FailedPass(f"a micro-batch of another size fails ({one_line(error)}). {ANY_SIZE}") from None


def tolerance_of(engine: Any) -> Tolerance:
    if engine.get_data_types()[0] != torch.float32 or engine.torch_autocast_enabled():
        return HALF
    return FP32_ON_GPU if engine.device.type == "cuda" else FP32


def _module_event(name: str, _: Any, module: Any) -> str:
    return f"{name} {module.ds_id}"


def _evaluating_layers(engine: Any) -> ExitStack:
    """Put the model's layers in evaluation mode, where none is random.

    The outermost modules stay in training mode, as they and the trainer choose the loss by it. So do Hugging
    Face's checkpointed layers, which would otherwise keep all their activations.
    """
    undo, model = ExitStack(), engine.module
    outermost = {engine, model, getattr(model, "get_base_model", lambda: model)()}
    for module in engine.modules():
        is_checkpointed = is_transformers_layer(module) and module.gradient_checkpointing and module.training
        override(undo, module, training=module in outermost or is_checkpointed)
    for module in outermost:
        override(undo, module, train=lambda *_: None)
    return undo

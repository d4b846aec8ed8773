"""What dropping a step, and keeping the ranks on one path, take in a DeepSpeed engine."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from deepspeed.runtime.zero.parameter_offload import DeepSpeedZeRoOffload

from dsbatch.device.collectives import RankGroup
from dsbatch.device.timer import StepTimer
from dsbatch.integrations.deepspeed.compat import can_drop_a_step
from dsbatch.integrations.deepspeed.gradients import drop_gradients
from dsbatch.integrations.deepspeed.released_weights import ReleasedWeightWatch
from dsbatch.integrations.guard import PassGuard
from dsbatch.monitor.shared_path import SharedPath
from dsbatch.overrides import override

_MODULE_EVENTS = (
    "pre_sub_module_forward_function",
    "post_sub_module_forward_function",
    "pre_sub_module_backward_function",
)
"""Where ZeRO 3 may gather a module's weights, or has just ended a module."""


class EngineGuard(PassGuard):
    def __init__(self, engine: Any, ranks: RankGroup, timer: StepTimer) -> None:
        can_drop = can_drop_a_step(engine)
        super().__init__(
            engine, engine.module, ranks, timer, can_drop=can_drop, is_half=has_half_precision(engine)
        )
        self.zero_stage = int(engine.zero_optimization_stage())
        self.needs_one_path = bool(self.zero_stage and engine.dp_world_size > 1)
        self._released_weights = ReleasedWeightWatch(engine)
        self._numbers = {id(each): number for number, each in enumerate(engine.module.parameters())}

    @property
    def has_read_released_weights(self) -> bool:
        return self._released_weights.has_seen_a_read

    def watching_weights(self) -> AbstractContextManager[None]:
        return self._released_weights.in_first_step()

    def drop_gradients(self) -> None:
        drop_gradients(self.engine)

    @contextmanager
    def _following(self, path: SharedPath) -> Iterator[Callable[[], None]]:
        engine, optimizer = self.engine, self.engine.optimizer
        if not self.needs_one_path:
            yield lambda: None
            return
        is_stage_3 = self.zero_stage == 3
        on_gradient = "reduce_ready_partitions_and_remove_grads" if is_stage_3 else "process_gradients"
        with ExitStack() as undo:
            if hasattr(optimizer, on_gradient):  # BF16_Optimizer reduces whole buffers, in any order.
                reported = _reporting(path, getattr(optimizer, on_gradient), self._gradient_event)
                override(undo, optimizer, **{on_gradient: reported})
            reported = _reporting(path, engine.allreduce_gradients, lambda *_: "reduce")
            override(undo, engine, allreduce_gradients=reported)
            if is_stage_3:
                report_gathers(undo, path)
            path.begin()
            yield path.end

    def _gradient_event(self, parameter: torch.Tensor, *_: Any) -> str:
        return f"gradient {self._numbers.get(id(parameter))}"


def has_half_precision(engine: Any) -> bool:
    return bool(engine.get_data_types()[0] != torch.float32 or engine.torch_autocast_enabled())


def report_gathers(undo: ExitStack, path: SharedPath) -> None:
    """Until `undo` is unwound, each ZeRO 3 engine follows the path, that of a reference model too."""
    for name in _MODULE_EVENTS:
        reported = _reporting(path, getattr(DeepSpeedZeRoOffload, name), partial(_module_event, name))
        undo.enter_context(patch.object(DeepSpeedZeRoOffload, name, reported))


def _reporting(path: SharedPath, stock: Callable[..., Any], event: Callable[..., str]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        path.reach(event(*args))
        return stock(*args, **kwargs)

    return call


def _module_event(name: str, _: Any, module: Any) -> str:
    return f"{name} {module.ds_id}"

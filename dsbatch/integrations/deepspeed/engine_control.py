"""What a loop that calls an engine itself, as Hugging Face's Trainer does, must be able to change in it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from dsbatch.device.collectives import RankGroup
from dsbatch.device.timer import StepTimer
from dsbatch.integrations.deepspeed.backends import set_optimizer_accumulation
from dsbatch.integrations.deepspeed.compat import check_engine
from dsbatch.integrations.deepspeed.guard import EngineGuard
from dsbatch.integrations.deepspeed.timing import timing
from dsbatch.overrides import override


class EngineControl:
    """Make it, and call its methods, on all ranks. What a method changes lasts until `undo` is unwound."""

    updates_in_backward = True
    """False if the loop makes the update itself, after its last call of backward has returned."""

    def __init__(self, engine: Any, ranks: RankGroup, timer: StepTimer) -> None:
        check_engine(engine)
        self._engine = engine
        self._timer = timer
        self.optimizer = engine.basic_optimizer
        self.guard = EngineGuard(engine, ranks, timer)

    @property
    def lr(self) -> float:
        return float(self._engine.get_lr()[0])

    @property
    def skipped_updates(self) -> int:
        return int(self._engine.skipped_steps)

    def backward_and_update(self) -> tuple[Callable[..., Any], Callable[..., Any]]:
        """The two functions that the loop calls after each forward pass."""
        return self._engine.backward, self._engine.step

    def intercept(
        self, undo: ExitStack, backward: Callable[..., Any], update: Callable[..., Any] | None = None
    ) -> None:
        """Have the loop call these in their place."""
        override(undo, self._engine, backward=backward, step=update or self._engine.step)

    def begin_step(self, undo: ExitStack, regrouped_batches: int | None) -> None:
        """`regrouped_batches` is the number of micro-batches, or None if they are the loop's own."""
        engine = self._engine
        if regrouped_batches is not None:
            set_optimizer_accumulation(engine, regrouped_batches)
            undo.callback(set_optimizer_accumulation, engine, engine.gradient_accumulation_steps())
        if self._timer.is_running:
            undo.enter_context(timing(engine, self._timer))

    def set_boundary(self, is_last: bool) -> None:
        """Say whether the coming regrouped micro-batch is the step's last."""
        self._engine.set_gradient_accumulation_boundary(is_last)

"""Forward and backward passes that all ranks can drop, and probes that leave no trace."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from dsbatch.device.collectives import RankGroup
from dsbatch.device.timer import StepTimer
from dsbatch.errors import DsbatchError, is_out_of_memory, one_line
from dsbatch.models.checkpointing import is_transformers_layer
from dsbatch.models.dropout import WithoutDropout
from dsbatch.models.precision import AutocastWatch, without_tf32
from dsbatch.monitor.oom import DroppedStep, Unproven
from dsbatch.monitor.shared_path import SharedPath
from dsbatch.monitor.step_guard import StepGuard
from dsbatch.overrides import override
from dsbatch.policy.loss_kinds import ANY_SIZE
from dsbatch.policy.loss_laws import FP32, FP32_ON_GPU, HALF, Tolerance

READS_RELEASED_WEIGHTS = (
    "your code reads weights that ZeRO 3 has released. Read them inside deepspeed.zero.GatheredParameters"
)


class FailedPass(Unproven):
    """The user's code raised an exception in a micro-batch that dsbatch had formed."""


class PassGuard:
    """For a model whose weights are not sharded. Make it, and call its methods, on all ranks."""

    zero_stage = 0
    needs_one_path = False
    """True if all ranks must run the same modules in a micro-batch."""

    def __init__(
        self,
        engine: Any,
        module: nn.Module,
        ranks: RankGroup,
        timer: StepTimer,
        *,
        can_drop: bool,
        is_half: bool,
    ) -> None:
        """`engine` is what the loop calls, and `module` the model inside it."""
        self.engine = engine
        self.module = module
        self.ranks = ranks
        self._timer = timer
        self.tolerance = tolerance_on(ranks.device, is_half=is_half)
        """The error that rounding may cause in the losses of a probe."""
        self.can_drop = all(ranks.gather([can_drop])[0])
        self._guard = StepGuard(ranks)
        self._path = SharedPath(ranks)
        self._probe_path = SharedPath(ranks)

    @property
    def has_read_released_weights(self) -> bool:
        """True if the user's code on this rank has done so inside `watching_weights`."""
        return False

    def watching_weights(self) -> AbstractContextManager[None]:
        """For each step's passes."""
        return nullcontext()

    def drop_gradients(self) -> None:
        """It runs no collective."""
        self.module.zero_grad()

    def run(self, passes: Callable[[], None]) -> None:
        """As `StepGuard.run`. If the engine cannot drop a step, a finding ends the job before it can hang."""
        if self.can_drop:
            self._guard.run(passes, self.drop_gradients, partial(self._timer.run, "idle"))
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

    def select_branch(self, name: str) -> None:
        """Name the kind of the coming micro-batch, if kinds run different modules."""
        self._path.branch = name

    def on_one_path(self, is_needed: bool = True) -> AbstractContextManager[Callable[[], None]]:
        """Raises `OtherPath` before the ranks' collectives can differ. Call its value after each backward."""
        return self._following(self._path) if is_needed else nullcontext(lambda: None)

    def probe(self, passes: list[Callable[[], None]]) -> None:
        """Run forward passes with no dropout and no TF32, and leave the engine ready for a step."""

        def forward() -> None:
            with errors_as_findings(), self._following(self._probe_path) as end:
                for one in passes:
                    one()
                    end()

        self._probe_path.forget()
        watch = AutocastWatch()
        try:
            with self._evaluating_layers(), WithoutDropout(), without_tf32(), watch:
                self.run(forward)
        except DroppedStep:
            self.drop_gradients()
            raise
        if self.zero_stage == 3:  # It has counted modules for a backward that never comes.
            self.drop_gradients()
        if any(self.ranks.gather([watch.has_seen_autocast])[0]):
            self.tolerance = HALF

    def _following(self, path: SharedPath) -> AbstractContextManager[Callable[[], None]]:
        return nullcontext(lambda: None)

    def _evaluating_layers(self) -> ExitStack:
        """Put the model's layers in evaluation mode, where none is random.

        The outermost modules stay in training mode, as they and the trainer choose the loss by it. So do
        Hugging Face's checkpointed layers, which would otherwise keep all their activations.
        """
        undo = ExitStack()
        model = self.module
        outermost = {self.engine, model, getattr(model, "get_base_model", lambda: model)()}
        for module in self.engine.modules():
            is_checkpointed = (
                is_transformers_layer(module) and module.gradient_checkpointing and module.training
            )
            override(undo, module, training=module in outermost or is_checkpointed)
        for module in outermost:
            override(undo, module, train=lambda *_: None)
        return undo


@contextmanager
def errors_as_findings() -> Iterator[None]:
    """For micro-batches that the unmodified job would not have run. An OOM stays an OOM."""
    try:
        yield
    except Exception as error:
        if is_out_of_memory(error):
            raise
        raise FailedPass(f"a micro-batch of another size fails ({one_line(error)}). {ANY_SIZE}") from None


def tolerance_on(device: torch.device, *, is_half: bool) -> Tolerance:
    if is_half:
        return HALF
    return FP32_ON_GPU if device.type == "cuda" else FP32

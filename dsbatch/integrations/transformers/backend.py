"""Running the Trainer's own `training_step` on other micro-batches, with the update held back."""

import copy
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch

from dsbatch.batch import Sizes
from dsbatch.errors import is_out_of_memory, one_line
from dsbatch.integrations.deepspeed.backends import set_optimizer_accumulation
from dsbatch.integrations.deepspeed.compat import can_drop_a_step, check_engine
from dsbatch.integrations.deepspeed.gradients import drop_gradients
from dsbatch.integrations.deepspeed.timing import timing
from dsbatch.integrations.transformers.counters import Counters
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.monitor.backend import Backend
from dsbatch.monitor.loss_weights import weighted_loss
from dsbatch.monitor.oom import DroppedStep
from dsbatch.monitor.snapshot import Snapshot
from dsbatch.monitor.step_guard import StepGuard
from dsbatch.overrides import override

TrainingStep = Callable[[Any, Any, Any], torch.Tensor]


class TrainerBatch(NamedTuple):
    inputs: Any
    weight: float
    """The factor on its loss."""
    origin: LoadedBatch
    """A loaded batch whose call of `training_step` this one's stands for."""


class ProbeError(Exception):
    """The loss cannot be computed without gradients, for another cause than memory. Raised on all ranks."""


class TrainerBackend(Backend):
    def __init__(self, trainer: Any, engine: Any, training_step: TrainingStep) -> None:
        check_engine(engine)
        self.trainer, self.engine, self._training_step = trainer, engine, training_step
        self.module, self.optimizer, self.device = engine.module, engine.basic_optimizer, engine.device
        self.can_recover = all(self.ranks.gather([can_drop_a_step(engine)])[0])
        self._guard, self._snapshot = StepGuard(self.ranks), Snapshot(self.module, self.device)
        arguments, size = trainer.args, self.ranks.size
        loaded = trainer._train_batch_size // (size if trainer.accelerator.split_batches else 1)
        self._sizes = Sizes(max(1, loaded), arguments.gradient_accumulation_steps, size)

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    @property
    def lr(self) -> float:
        return float(self.engine.get_lr()[0])

    def take_snapshot(self) -> None:
        self._snapshot.take()
        self.counters = Counters(self.trainer)

    def forget_step(self) -> None:
        """Return to the snapshot, after a `DroppedStep`."""
        drop_gradients(self.engine)
        self._restore()

    def step(self, batches: Sequence[TrainerBatch]) -> torch.Tensor:
        """Take one optimizer step, and return the sum of the weighted losses."""
        engine, losses = self.engine, []
        backward, skipped_before = engine.backward, engine.skipped_steps

        def forward_and_backward() -> None:
            with self.memory_limit:
                for number, batch in enumerate(batches, start=1):
                    scaled = partial(_weighted_backward, backward, batch.weight)
                    loss = self._run(batch, scaled, is_last=number == len(batches))
                    losses.append(weighted_loss(loss, batch.weight))

        with ExitStack() as undo:
            set_optimizer_accumulation(engine, len(batches))
            undo.callback(set_optimizer_accumulation, engine, engine.gradient_accumulation_steps())
            if self.timer.is_running:
                undo.enter_context(timing(engine, self.timer))
            if self.recovers:
                self._guarded(forward_and_backward)
            else:
                forward_and_backward()
            self.before_update()
            engine.step()
        self.was_skipped = engine.skipped_steps > skipped_before
        return torch.stack(losses).sum(0)

    def probe(self, batches: Sequence[TrainerBatch]) -> list[torch.Tensor]:
        """What each micro-batch would pass to backward, without dropout. An OOM raises `DroppedStep`."""
        losses: list[torch.Tensor] = []
        failure = ""

        def forward() -> None:
            nonlocal failure
            try:
                for batch in batches:
                    passed: list[torch.Tensor] = []
                    self._run(batch, lambda loss, *_, keep=passed.append, **__: keep(loss), is_last=False)
                    losses.append(torch.stack(passed).sum())
            except Exception as error:
                failure = "" if is_out_of_memory(error) else one_line(error)
                raise MemoryError from None  # The guard then frees the ranks that wait in a collective.

        self.take_snapshot()
        try:
            with self._without_dropout(), torch.no_grad():
                self._guarded(forward)
        except DroppedStep as dropped:
            drop_gradients(self.engine)
            if cause := self.ranks.gather_objects(failure)[dropped.rank]:
                raise ProbeError(cause) from None
            raise
        finally:
            self._restore()
            self.trainer.accelerator.sync_gradients = True
        return losses

    def _run(self, batch: TrainerBatch, backward: Callable[..., Any], *, is_last: bool) -> torch.Tensor:
        trainer, engine = self.trainer, self.engine
        trainer.accelerator.sync_gradients = is_last
        engine.set_gradient_accumulation_boundary(is_last)
        with ExitStack() as undo:
            # accelerate updates inside its backward, when the ranks do not yet know that all have succeeded.
            override(undo, engine, backward=backward, step=_do_nothing)
            override(undo, trainer, current_gradient_accumulation_steps=batch.origin.accumulation)
            return self._training_step(engine, copy.copy(batch.inputs), batch.origin.items)

    def _guarded(self, passes: Callable[[], None]) -> None:
        self._guard.run(passes, partial(drop_gradients, self.engine), partial(self.timer.run, "idle"))

    def _restore(self) -> None:
        self._snapshot.restore()
        self.counters.restore()

    def _without_dropout(self) -> ExitStack:
        """The outermost modules stay in training mode, as they and the trainer choose the loss by it."""
        undo, model = ExitStack(), self.module
        outermost = {self.engine, model, getattr(model, "get_base_model", lambda: model)()}
        for module in self.engine.modules():
            override(undo, module, training=module in outermost)
        for module in outermost:
            override(undo, module, train=_do_nothing)
        override(undo, self.trainer, log=_do_nothing)
        return undo


def _weighted_backward(
    backward: Callable[..., Any], weight: float, loss: torch.Tensor, *args: Any, **kwargs: Any
) -> Any:
    return backward(loss if weight == 1 else weighted_loss(loss, weight), *args, **kwargs)


def _do_nothing(*_: Any, **__: Any) -> None:
    pass

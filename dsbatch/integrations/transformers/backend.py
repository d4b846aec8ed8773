"""Running the Trainer's own `training_step` on micro-batches, so that all ranks can drop the step."""

import copy
from collections.abc import Callable, MutableMapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from accelerate.utils import send_to_device
from torch.utils._pytree import tree_map_only

from dsbatch.batch import Sizes
from dsbatch.data.collating import tensors_in
from dsbatch.device.collectives import RankGroup
from dsbatch.integrations.guard import errors_as_findings
from dsbatch.integrations.speedups.control import SpeedupControl
from dsbatch.integrations.transformers.counters import Counters
from dsbatch.integrations.transformers.known_code import KnownLosses, untested_trainer
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.per_call_code import (
    has_work_around_the_step,
    substep_callbacks,
    works_between_substeps,
)
from dsbatch.integrations.transformers.plain_control import PlainControl
from dsbatch.monitor.backend import Backend, StepConditions
from dsbatch.monitor.loss.reading import Weight
from dsbatch.monitor.snapshot import Snapshot
from dsbatch.monitor.user_state import UserState
from dsbatch.overrides import override

TrainingStep = Callable[[Any, Any, Any], torch.Tensor]


class TrainerBatch(NamedTuple):
    inputs: Any
    samples: int
    origin: LoadedBatch
    """A loaded batch whose call of `training_step` this one's stands for."""
    amounts: Sequence[float] = ()
    """By part of the loss, what its mean divides by in this micro-batch."""
    weights: Sequence[Weight] = ()
    """By part of the loss."""
    has_images: bool = False
    """True if the samples were grouped by that, so that it is the same on all ranks."""


class LossCheck(Protocol):
    def before_backward(self, number: int, loss: torch.Tensor) -> torch.Tensor:
        """It may weight the loss's gradient, and returns the weighted value. It may raise `Unproven`."""

    def before_update(self) -> None: ...


class _AtBackward(BaseException):
    """Ends a probe's `training_step`, so that no code after its backward runs."""


class TrainerBackend(Backend):
    def __init__(
        self, trainer: Any, engine: Any, training_step: TrainingStep, speedups: frozenset[str] | None
    ) -> None:
        self.trainer, self.engine, self.training_step = trainer, engine, training_step
        has_own_step = has_work_around_the_step(training_step, trainer)
        if trainer.is_deepspeed_enabled:
            from dsbatch.integrations.deepspeed.engine_control import EngineControl

            self.device = engine.device
            self.control: EngineControl | PlainControl = EngineControl(engine, self.ranks, self.timer)
        else:
            self.device = device_of(trainer)
            if trainer.accelerator.num_processes == 1:
                self.ranks = RankGroup.alone(self.device)
            self.control = PlainControl(trainer, engine, self.ranks, self.timer, has_own_step=has_own_step)
        self.guard = self.control.guard
        self.module = self.guard.module
        self.optimizer = self.control.optimizer
        self.recovers = self.guard.can_drop
        self.speedups = SpeedupControl(self.guard, speedups)
        has_own_work = has_own_step or works_between_substeps(trainer)
        if any(self.ranks.gather([has_own_work])[0]):
            self.speedups.rule_out_all(
                "your code does work of its own in the step, which a replay would repeat"
            )
        if cause := untested_trainer(trainer):
            self.speedups.rule_out_all(cause)
        self.snapshot = Snapshot(self.module, self.device)
        self._known_losses = KnownLosses(trainer)
        self.user_state = UserState(None)
        self.held_substeps: Sequence[Callable[[], None]] = ()
        """The step's `on_substep_end` events, which the Trainer's loop has raised before any of its work."""
        arguments, size = trainer.args, self.ranks.size
        loaded = trainer._train_batch_size // (size if trainer.accelerator.split_batches else 1)
        self._sizes = Sizes(max(1, loaded), arguments.gradient_accumulation_steps, size)

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    def keep_counters(self) -> None:
        self.counters = Counters(self.trainer)

    def keep_user_state(self) -> None:
        """Call it before work that the unmodified job would not have done."""
        trainer = self.trainer
        functions = trainer.compute_loss, trainer.compute_loss_func, self.training_step
        callbacks = [each.on_substep_end for each in substep_callbacks(trainer)]
        self.user_state = UserState(self.module, trainer, vars(trainer.state), *functions, *callbacks)

    def undo_probe(self) -> bool:
        """Return to the start of the step. True if the probe had changed the user's own state."""
        self.counters.restore()
        has_changed = self.user_state.has_changed()
        self.snapshot.restore()
        self.user_state.restore()
        return has_changed

    def step(
        self,
        batches: Sequence[TrainerBatch],
        check: LossCheck | None,
        conditions: StepConditions,
        *,
        is_regrouped: bool,
    ) -> list[torch.Tensor]:
        """Take one optimizer step, and return what each call of `training_step` has returned.

        The update stays where the Trainer makes it, which under DeepSpeed is inside the last call. The ranks
        vote just before it.
        """
        control = self.control
        backward, update = control.backward_and_update()
        losses = []
        before_the_vote = ExitStack()
        has_voted = False

        def checked_backward(
            number: int, end_path: Callable[[], None], loss: Any, *args: Any, **kwargs: Any
        ) -> Any:
            if has_voted or not check:
                return backward(loss, *args, **kwargs)
            own_value = loss.data
            loss.data = check.before_backward(number, loss).to(loss.dtype)  # DeepSpeed's monitors log it.
            try:
                result = backward(loss, *args, **kwargs)
            finally:
                loss.data = own_value
            end_path()
            return result

        def vote_and_update(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_voted
            if not has_voted:
                if check:
                    check.before_update()
                before_the_vote.close()
                self.guard.commit()
                has_voted = True
                conditions.after_passes()
            return update(*args, **kwargs)

        def passes() -> None:
            with before_the_vote:
                before_the_vote.enter_context(conditions.memory_limit)
                if is_regrouped:
                    before_the_vote.enter_context(errors_as_findings())
                before_the_vote.enter_context(self.guard.watching_weights())
                self.speedups.install(before_the_vote)
                end_path = before_the_vote.enter_context(self.guard.on_one_path(is_regrouped))
                for number, batch in enumerate(batches):
                    is_last = number == len(batches) - 1
                    # One event comes between two micro-batches, and those left over come before the last.
                    for send in self.held_substeps[max(0, number - 1) : None if is_last else number]:
                        send()
                    if is_regrouped:
                        control.set_boundary(is_last)
                        self.guard.select_branch("images" if batch.has_images else "")
                    with ExitStack() as undo:
                        checked = partial(checked_backward, number, end_path)
                        control.intercept(undo, checked, vote_and_update if is_last else update)
                        undo.enter_context(self.speedups.micro_batch(number))
                        may_run_again = bool(check or self.speedups.candidates)
                        losses.append(self._run(batch, is_last=is_last, may_run_again=may_run_again))

        with ExitStack() as undo:
            control.begin_step(undo, len(batches) if is_regrouped else None)
            if check:
                self._known_losses.install(undo)
            undo.callback(setattr, self.trainer.accelerator, "sync_gradients", True)
            self.guard.run(passes)
        return losses

    def probe(
        self, batches: Sequence[TrainerBatch], observe: Callable[[TrainerBatch, torch.Tensor], None]
    ) -> None:
        """Show `observe` what each micro-batch would pass to backward, without dropout."""

        def forward(batch: TrainerBatch) -> None:
            def backward(loss: torch.Tensor, *_: Any, **__: Any) -> None:
                observe(batch, loss)
                raise _AtBackward

            with suppress(_AtBackward), ExitStack() as undo:
                self.control.intercept(undo, backward)
                self._run(batch, is_last=False, may_run_again=True)

        with ExitStack() as undo:
            self._known_losses.install(undo)
            override(undo, self.trainer, log=lambda *_, **__: None)
            undo.callback(setattr, self.trainer.accelerator, "sync_gradients", True)
            self.guard.probe([partial(forward, batch) for batch in batches])

    def _run(self, batch: TrainerBatch, *, is_last: bool, may_run_again: bool) -> torch.Tensor:
        trainer = self.trainer
        inputs = _placed_like(copy.copy(batch.inputs), batch.origin.inputs)
        if may_run_again and isinstance(inputs, MutableMapping):
            # The user's code may change tensors in place.
            inputs.update(tree_map_only(torch.Tensor, torch.clone, dict(inputs)))
        trainer.accelerator.sync_gradients = is_last
        self._known_losses.items = batch.origin.items
        with ExitStack() as undo:
            override(undo, trainer, current_gradient_accumulation_steps=batch.origin.accumulation)
            return self.training_step(self.engine, inputs, batch.origin.items)


def device_of(trainer: Any) -> torch.device:
    """As tensors name it: a GPU with its index, and the CPU without."""
    return torch.empty(0, device=trainer.args.device).device


def _placed_like(inputs: Any, loaded: Any) -> Any:
    """A batch that was collated again is on the host. A subclass expects it where the loader puts its own."""
    gpus = [tensor.device for tensor in tensors_in(loaded) if tensor.is_cuda]
    if not gpus or any(tensor.is_cuda for tensor in tensors_in(inputs)):
        return inputs
    return send_to_device(inputs, gpus[0], non_blocking=True)

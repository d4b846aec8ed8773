"""Deciding whether a Trainer's step is regrouped. What is not proven to keep the gradient runs as loaded."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from dsbatch.data.collating import CollateFn
from dsbatch.integrations.guard import READS_RELEASED_WEIGHTS
from dsbatch.integrations.transformers.backend import TrainerBackend
from dsbatch.integrations.transformers.known_code import (
    is_causal,
    is_grpo,
    trainer_obstacle,
    untested_trainer,
)
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.loss_proof import LossProof, NotThisStep, OtherLoss, Refuted
from dsbatch.integrations.transformers.per_call_code import (
    call_counter,
    has_work_around_the_step,
    works_between_substeps,
)
from dsbatch.integrations.transformers.samples import (
    NO_TEXT,
    OtherBatch,
    RawSamples,
    Rows,
    StepSamples,
    has_several_packed_rows,
    lengths_of,
    why_not_collated_again,
)
from dsbatch.integrations.transformers.step_plan import AsLoadedPlan, StaysOnItsRank, StepPlan
from dsbatch.models.own_state import OwnState
from dsbatch.monitor.batch_dependence import RopeLimit
from dsbatch.monitor.notes import Notes, ignored_caps
from dsbatch.monitor.oom import DroppedStep, Unproven, vote
from dsbatch.monitor.user_state import is_unknown_code, is_users, users_modules
from dsbatch.policy import loss_kinds
from dsbatch.policy.pause import Pause
from dsbatch.policy.state import SizeLimits

_PER_CALL = (
    "{} once for each micro-batch, and so would run more or less often. If that does no harm, declare the "
    'loss with loss_kind "sample_mean", "token_mean" or "sum".'
)
_CHANGES_WEIGHTS = "your code changes the weights"
_CANNOT_DROP = (
    "this engine cannot drop a step whose loss turns out to differ. Declare the loss with loss_kind "
    '"sample_mean", "token_mean" or "sum" to regroup without that check.'
)
_NOT_AVERAGED = (
    "the Trainer has not wrapped the model in DDP, so the ranks do not average their gradients. That happens "
    "when evaluate or predict is called before train. Use eval_on_start instead."
)
_CANNOT_SPLIT = "the batches cannot be split into their samples, as {}. No loss_kind changes that."
_RUNNING_STATISTIC = "{} is a running statistic of the micro-batches. " + loss_kinds.APPROXIMATE
_FIRST_STEP = "The first step runs as loaded, as your code may initialise itself from the first batch."
_PACKED_ROWS = "their rows are packed documents, which flash attention keeps apart only in a batch of one row"
_UNEVEN_MEANS = (
    "The loss is a mean over one micro-batch's tokens, and cannot be weighted sample by sample. So dsbatch "
    "splits the loaded batches, but does not mix them. A loss that divides by num_items_in_batch can be "
    "regrouped freely, which is faster."
)


class Regrouper:
    """For each step call `begin`, then `plan` for each attempt at it, and then `end`. Do so on all ranks."""

    def __init__(
        self,
        backend: TrainerBackend,
        limits: SizeLimits,
        collate_fn: CollateFn | None,
        length_fn: Callable[[Any], Any] | None,
        loss_kind: str,
    ) -> None:
        self._backend, self._limits, self._kind = backend, limits, loss_kind
        self.collate_fn, self.length_fn = collate_fn, length_fn
        self.proof, self.notes = LossProof(backend, loss_kind), Notes(backend.ranks.rank)
        self._rope = None if loss_kind == "approximate" else RopeLimit(backend.module)
        self._is_causal = is_causal(backend.module)
        self._has_other_code = _has_other_code(backend.trainer, backend.module)
        self.has_users_code = any(backend.ranks.gather([_has_users_code(backend.trainer, backend.module)])[0])
        self._has_watched_weights = False
        self._obstacle = backend.ranks.first_of_any(self._obstacle_in_code())
        """Why no step can be regrouped, and the way out."""
        self._finding = ""
        """The same for the steps of the pause."""
        self._pause, self._collating_pause, self._moving_pause = Pause(), Pause(), Pause()
        self._why_rows: str | None = None
        self._is_collator_checked = False
        self._is_first = True
        self._state_at_first: OwnState | None = None
        self._state_before_passes: OwnState | None = None
        self._has_moved_once = False
        """True if state has changed in the first step as a running statistic would. The second step tells."""
        self._keeps_ranks = False
        """True if each rank has state of its own, which a sample's loss may depend on."""

    def begin(self, step: int, loaded: Sequence[LoadedBatch]) -> None:
        self._step, self._loaded = step, loaded
        self._must_stay = self._obstacle
        """Why this step cannot be regrouped, whatever the memory."""
        self._prefers_loaded = self._pause.is_on(step)
        self._is_over_a_cap = False
        self._state_before_passes = None
        if self._has_moved_once:
            self._prefers_loaded = True
            self._state_at_first = self._own_state()
        if self._is_first and not self._obstacle:
            # The first step shows the loss of whole batches, and lets lazy initialisations see theirs.
            self._is_over_a_cap = any(self._backend.ranks.gather([any(map(self._exceeds_a_cap, loaded))])[0])
            self._prefers_loaded = not self._is_over_a_cap or bool(users_modules(self._backend.module))
            self._state_at_first = self._own_state()
        self._is_first = False

    @property
    def reason(self) -> str | None:
        """For the record of a step that ran as loaded. A first step needs none, unless it exceeds a cap."""
        caps = ignored_caps(self._limits.max_tokens, self._limits.maximum)
        if cause := self._must_stay or (self._pause.is_on(self._step) and self._finding):
            extent = "the batches" if self._obstacle else "some steps' batches"
            return f"dsbatch runs {extent} as they were loaded, and only measures them, as {cause}{caps}"
        if self._is_over_a_cap:
            return _FIRST_STEP + caps
        return None

    def plan(self) -> AsLoadedPlan:
        """It may raise `DroppedStep`. Pass that on to `after_finding` or `after_oom`, and plan again."""
        backend, loaded = self._backend, self._loaded
        if not self._must_stay and not self._prefers_loaded:
            backend.keep_user_state()
            if self._has_other_code:
                self.proof.reader.mixing.forget()
            if not self.proof.laws and self._kind == "auto":
                finding = Refuted(_PER_CALL.format("your code may take items from an iterator"))
                vote(backend.ranks, False, finding if backend.user_state.has_iterator else None)
            samples = self._samples()
            has_probed = self.proof.update(loaded, samples)
            has_own_state = has_probed and backend.undo_probe()
            self._prefers_loaded = self._is_over_a_cap and any(backend.ranks.gather([has_own_state])[0])
            if not self._prefers_loaded:
                if has_probed and self._kind != "approximate":
                    self._state_before_passes = self._own_state()
                return self._regrouping(samples)
        lengths = [length for batch in loaded for length in lengths_of(batch, self.length_fn)]
        return AsLoadedPlan(loaded, lengths, backend.ranks, is_final=bool(self._must_stay))

    def after_finding(self, finding: Unproven) -> None:
        if isinstance(finding, OtherBatch):
            self._collating_pause.start(self._step)
            self._why_rows = str(finding)
        elif isinstance(finding, StaysOnItsRank):
            self._moving_pause.start(self._step)
            self.notes.add(f"dsbatch does not balance some steps' samples over the ranks, as {finding}.")
        elif isinstance(finding, Refuted):
            self._must_stay = self._obstacle = str(finding)
        elif isinstance(finding, NotThisStep):
            self._must_stay = str(finding)
        else:
            self._must_stay = self._finding = str(finding)
            self._pause.start(self._step)
            self._backend.guard.forget_path()
            if isinstance(finding, OtherLoss):
                self.proof.forget()

    def after_oom(self) -> None:
        self._prefers_loaded = self._is_over_a_cap = False

    @property
    def reads_as_loaded(self) -> bool:
        return not self._obstacle and self.proof.wants_a_loaded_step

    def watching_weights(self, after_passes: Callable[[], None]) -> Callable[[], None]:
        """Call it before a step that runs as loaded, and call its result in place of `after_passes`.

        Code that changes the weights in each micro-batch must run exactly as often as it was written to.
        """
        if self._has_watched_weights or not self.has_users_code:
            return after_passes
        backend = self._backend
        before = _checksums(backend.module)

        def compare() -> None:
            after_passes()
            self._has_watched_weights = True
            own = _checksums(backend.module) != before, backend.guard.has_read_released_weights
            changes_weights, reads_released_weights = backend.ranks.gather(own)
            if any(reads_released_weights):
                self.stop_for(f"{READS_RELEASED_WEIGHTS}.")
            if any(changes_weights):
                backend.speedups.rule_out_all(_CHANGES_WEIGHTS)
                if self._kind == "auto":
                    self.stop_for(_PER_CALL.format(_CHANGES_WEIGHTS))

        return compare

    def stop_for(self, obstacle: str | None) -> None:
        if obstacle:
            self._must_stay = self._obstacle = obstacle

    def end(self) -> None:
        """Call it after the step. It looks at what the first steps have done to the model's own state."""
        state, self._state_at_first = self._state_at_first, None
        if not state:
            return
        own = state.has_been_initialised(), self._kind != "approximate" and state.running_statistic()
        gathered = self._backend.ranks.gather_objects(own)
        self._keeps_ranks |= any(is_initialised for is_initialised, _ in gathered)
        name = next(filter(None, (name for _, name in gathered)), None)
        if name and self._has_moved_once:
            self.stop_for(_RUNNING_STATISTIC.format(name))
        self._has_moved_once = bool(name) and not self._has_moved_once

    def check_state(self) -> None:
        """Call it after a regrouped step's passes. It looks only in the steps that were probed."""
        if self._state_before_passes and (name := self._state_before_passes.running_statistic()):
            raise Refuted(_RUNNING_STATISTIC.format(name))

    def _own_state(self) -> OwnState:
        module, trainer = self._backend.module, self._backend.trainer
        owners = (
            [*users_modules(module), trainer] if is_users(type(trainer).__module__) else users_modules(module)
        )
        return OwnState(module, owners)

    def _obstacle_in_code(self) -> str | None:
        backend = self._backend
        if backend.ranks.size > 1 and backend.engine is backend.module:
            return _NOT_AVERAGED
        if self._kind == "as_loaded":
            return loss_kinds.ASKED_FOR
        if cause := untested_trainer(backend.trainer):
            return f"{cause}."
        if self._kind != "approximate" and (obstacle := trainer_obstacle(backend.trainer, backend.module)):
            return f"{obstacle}. {loss_kinds.APPROXIMATE}"
        if self._kind != "auto":
            return None
        if has_work_around_the_step(backend.training_step, backend.trainer):
            return _PER_CALL.format("the Trainer's training_step has code of its own that runs")
        if works_between_substeps(backend.trainer):
            return _PER_CALL.format("a callback's on_substep_end runs")
        if counter := call_counter(backend.trainer, backend.module):
            return _PER_CALL.format(f"your code reads `{counter}`, which it increments")
        return None if backend.guard.can_drop else _CANNOT_DROP

    def _exceeds_a_cap(self, batch: LoadedBatch) -> bool:
        tokens = batch.count * batch.padded_length
        return batch.count > self._limits.maximum or (batch.count > 1 and tokens > self._limits.max_tokens)

    def _samples(self) -> StepSamples:
        backend, loaded = self._backend, self._loaded
        if not self._is_collator_checked:
            causes = backend.ranks.gather_objects(why_not_collated_again(loaded[0], self.collate_fn))
            self._is_collator_checked, self._why_rows = True, next(filter(None, causes), None)
            self.collate_fn = None if self._why_rows else self.collate_fn
        rope = self._rope and next(
            filter(None, (self._rope.obstacle(batch.inputs) for batch in loaded)), None
        )
        rows = Rows(loaded, backend.sizes.micro_batch)
        has_packed_rows = any(has_several_packed_rows(batch.inputs) for batch in loaded)
        own = (
            all(batch.samples for batch in loaded) and not has_packed_rows,
            rows.can_split,
            rows.is_packed,
            bool(rope),
        )
        has_samples, can_split, is_packed, has_rope = backend.ranks.gather(own)
        if any(has_rope):
            vote(backend.ranks, False, NotThisStep(f"{rope}. {loss_kinds.APPROXIMATE}") if rope else None)
        is_paused = self._collating_pause.is_on(self._step)
        if self.collate_fn and all(has_samples) and not is_paused:
            return RawSamples(loaded, self.collate_fn, self.length_fn, is_causal=self._is_causal)
        cause = self._why_rows
        if any(is_packed):
            cause = _PACKED_ROWS
        elif self.collate_fn and not is_paused:
            cause = "the collator has dropped a sample, or a sample cannot be pickled"
        if not all(can_split):
            raise DroppedStep(0, NotThisStep(_CANNOT_SPLIT.format(cause)))
        has_one_shape = cause == NO_TEXT and len(set(rows.shapes)) == 1
        if not has_one_shape and not is_grpo(backend.trainer):
            self.notes.add(
                f"dsbatch splits and joins the batches by rows, and keeps their padding, as {cause}."
            )
        return rows

    def _regrouping(self, samples: StepSamples) -> StepPlan:
        has_own_items = (
            self._loaded[0].items is not None and not self._backend.trainer.args.average_tokens_across_devices
        )
        may_move = not (has_own_items or self._keeps_ranks or self._moving_pause.is_on(self._step))
        plan = StepPlan(
            self._loaded,
            samples,
            self.proof,
            self._backend.ranks,
            same_sizes=self._has_other_code,
            may_move=may_move,
            needs_one_path=self._backend.guard.needs_one_path,
        )
        if plan.has_uneven_means and any(law.count.kind == "targets" for law in self.proof.laws):
            self.notes.add(_UNEVEN_MEANS)
        return plan


def _has_other_code(trainer: Any, model: nn.Module) -> bool:
    """True unless a micro-batch runs only transformers' own code.

    Other code may gather a value for each sample, as TRL's DPO trainer does, so the ranks need equal sizes.
    """
    methods = type(trainer).training_step, trainer.compute_loss
    is_stock = all(getattr(each, "__module__", None) == "transformers.trainer" for each in methods)
    return not is_stock or trainer.compute_loss_func is not None or bool(users_modules(model))


def _has_users_code(trainer: Any, model: nn.Module) -> bool:
    """True if a micro-batch runs code that is neither a library's nor a known tool's."""
    functions = filter(None, (type(trainer).training_step, trainer.compute_loss, trainer.compute_loss_func))
    modules = (getattr(function, "__module__", None) for function in functions)
    return any(map(is_unknown_code, modules)) or bool(users_modules(model))


def _checksums(model: nn.Module) -> list[int]:
    """Of this rank's part of each trainable weight. A tensor's version would miss a write through `data`."""
    shards = (
        getattr(weight, "ds_tensor", weight).detach() for weight in model.parameters() if weight.requires_grad
    )
    return [int(shard.flatten().view(torch.int16).sum(dtype=torch.int16)) for shard in shards]

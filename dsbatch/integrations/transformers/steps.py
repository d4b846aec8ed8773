"""The Trainer's steps, from their loaded batches to their records. This is a `StepSource`."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from dsbatch.data.collating import sequence_of
from dsbatch.device.memory import make_meter
from dsbatch.errors import is_out_of_memory
from dsbatch.integrations.transformers.backend import TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.errors import OutOfMemoryAsLoaded
from dsbatch.integrations.transformers.loading import LoadedBatch, padded_text_length
from dsbatch.integrations.transformers.loss_checks import AsLoadedCheck, RegroupedCheck
from dsbatch.integrations.transformers.regrouper import Regrouper
from dsbatch.integrations.transformers.step_plan import AsLoadedPlan
from dsbatch.monitor.backend import StepConditions, StepOutcome
from dsbatch.monitor.controller import Controller, StepCounts
from dsbatch.monitor.oom import Unproven
from dsbatch.monitor.step_recorder import StepRecorder
from dsbatch.monitor.step_runner import StartedStep, StepRunner
from dsbatch.monitor.step_speedups import choose_grouping
from dsbatch.monitor.user_state import UserState
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.speedups import CHECKPOINTING, NAMES, PACKING
from dsbatch.records.run import Step


class TrainerSteps:
    """Make it, and call `take`, on all ranks."""

    _plan: AsLoadedPlan

    def __init__(self, backend: TrainerBackend, controller: Controller, regrouper: Regrouper) -> None:
        self.backend = backend
        self._controller = controller
        self._regrouper = regrouper
        self.recorder = StepRecorder(self._regrouper.notes)
        self._runner = StepRunner(backend.ranks.rank, self._controller, backend.snapshot, self.recorder)
        self._runner.make_room = self._give_up
        make_meter(backend.device).keep_freed_memory()
        self._packs_samples = False
        self._started: StartedStep | None = None

    def take(self, loaded: Sequence[LoadedBatch], data_seconds: float) -> torch.Tensor:
        """Returns this rank's loss as the Trainer sums it. Loading has taken `data_seconds`."""
        self._loaded = loaded
        trainer = self.backend.trainer
        self._started = self._runner.start(trainer.state.global_step, self, data_seconds)
        if self.backend.control.updates_in_backward:
            self.finish()
        else:
            self.backend.timer.go_on_in("optimizer")
        return self._loss

    def finish(self) -> None:
        """Record the step, unless that is done. Call it after the Trainer's update."""
        started, self._started = self._started, None
        if not started:
            return
        if not self.backend.control.updates_in_backward:
            was_skipped = self.backend.trainer.accelerator.optimizer_step_was_skipped
            started = started._replace(outcome=started.outcome._replace(was_skipped=was_skipped))
        self._runner.finish(started)

    def close(self) -> None:
        """The Trainer's update may have failed."""
        self._controller.abort_step()

    def begin(self, step: int) -> bool:
        self._step = step
        self._regrouper.begin(step, self._loaded)
        self.backend.keep_counters()
        return True

    def prepare(self) -> None:
        self._has_run = False
        self._is_final = False
        self._plan = self._regrouper.plan()
        self._is_final = self._plan.rules.is_final
        speedups = self.backend.speedups
        self._grouping = choose_grouping(
            self._controller,
            speedups,
            self._plan.lengths,
            self._plan.rules,
            self.backend.ranks.rank,
            self._allowed_speedups(),
        )
        for note in speedups.notes:
            self._regrouper.notes.add(note)

    def load(self) -> StepCounts:
        self._batches = self._micro_batches()
        samples = len(self._plan.lengths)
        sizes = self.backend.sizes
        return StepCounts(
            samples,
            own_samples=sum(batch.count for batch in self._loaded),
            is_full=len(self._loaded) >= sizes.accumulation and 2 * samples > sizes.global_batch,
            epoch=int(self.backend.trainer.state.epoch or 0),
        )

    def run(self, conditions: StepConditions) -> StepOutcome:
        backend = self.backend
        regrouper = self._regrouper
        batches, self._batches = self._batches, []
        lr = backend.control.lr
        skipped_before = backend.control.skipped_updates
        self._has_run = True
        if self._plan.rules.may_split:
            check = RegroupedCheck(regrouper.proof, batches, regrouper.check_state)
            backend.step(batches, check, conditions, is_regrouped=True)
            losses = check.losses
            backend.counters.average(
                [sum(map(len, slot)) for slot in self._grouping.slots], len(self._loaded)
            )
        else:
            reading = AsLoadedCheck(regrouper.proof, batches) if regrouper.reads_as_loaded else None
            conditions = conditions._replace(after_passes=regrouper.watching_weights(conditions.after_passes))
            losses = backend.step(batches, reading, conditions, is_regrouped=False)
            if reading:
                regrouper.stop_for(reading.teach())
        self._loss = torch.stack([loss.float() for loss in losses]).sum(0)
        regrouper.end()
        return StepOutcome(self._loss, lr, was_skipped=backend.control.skipped_updates > skipped_before)

    def commit(self, record: Step) -> Step:
        tokens = self._plan.unmasked_tokens or record.tokens
        record = replace(record, tokens=tokens)
        if self._packs_samples:
            record = replace(record, padded_tokens=tokens)
        if self._plan.rules.may_split:
            return record
        if reason := self._regrouper.reason:
            self._regrouper.notes.add(reason)
        return replace(record, token_budget=None, change=None, as_loaded=reason)

    def drop_gradients(self) -> None:
        if self._has_run:
            self.backend.guard.drop_gradients()
        self.backend.counters.restore()

    def after_finding(self, finding: Unproven) -> None:
        self.backend.user_state.restore()
        if not (self._has_run and self.backend.speedups.takes_the_blame(finding, suspects=Unproven)):
            self._regrouper.after_finding(finding)

    def after_oom(self, rank: int) -> bool:
        if (
            self._has_run
            and self.backend.speedups.candidates
            and (self._is_final or self._grouping.most_samples == 1)
        ):
            self.backend.user_state.restore()  # The replay has the same micro-batches, and so is exact.
        if self._is_final and not self._controller.can_shrink:
            # accelerate's `find_executable_batch_size` knows an OOM by its first words.
            raise OutOfMemoryAsLoaded(
                f"{self.backend.device.type.upper()} out of memory. Rank {rank} has no room for a batch of "
                f"step {self._step}, so lower per_device_train_batch_size or use gradient checkpointing. "
                f"{self._regrouper.reason}"
            )
        self._regrouper.after_oom()
        return True

    def abandon(self, error: BaseException) -> None:
        """An engine that cannot drop a step raises the OOM itself."""
        if self._is_final and isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise OutOfMemoryAsLoaded(f"{error} {self._regrouper.reason}") from error

    def _give_up(self, error: OutOfBudgetError, *, is_oom: bool) -> None:
        if not is_oom:
            raise error
        ways = ["shorter samples", "LoRA"]
        if CHECKPOINTING not in self.backend.speedups.candidates:
            ways.append("gradient checkpointing")
        if self.backend.guard.zero_stage < 3:
            ways.append(
                "a higher ZeRO stage" if self.backend.trainer.is_deepspeed_enabled else "DeepSpeed's ZeRO"
            )
        raise OutOfBudgetError(f"{error.args[0]} Use {', '.join(ways[:-1])} or {ways[-1]}.") from None

    def _allowed_speedups(self) -> set[str]:
        """Two of them may cost a replay, which a user's code is known to survive only if regrouped."""
        if self._plan.rules.may_split:
            return set(NAMES) if self._plan.has_own_lengths else set(NAMES) - {PACKING}
        if not self.backend.speedups.candidates:
            return set()
        self.backend.keep_user_state()
        if self.backend.user_state.has_iterator:
            return set()
        return {CHECKPOINTING} if self._regrouper.has_users_code else set(NAMES) - {PACKING}

    def _micro_batches(self) -> list[TrainerBatch]:
        collator_state = UserState(None, self._regrouper.collate_fn)
        try:
            made = self._plan.micro_batches(self._grouping)
        finally:
            collator_state.restore()
        has_media = any(batch.media.any() or batch.image_token is not None for batch in self._loaded)
        for batch, positions in made:
            sequence = sequence_of(batch.inputs)
            self._packs_samples |= sequence is not None and len(positions) > 1 and sequence.shape[:1] == (1,)
            # A length that counts patches and frames is no length of the padded text.
            if not self._packs_samples and (self._regrouper.length_fn or not has_media):
                length = padded_text_length(batch.inputs, len(positions))
                self._controller.measurer.note_padding(self._plan.lengths[positions].max(), length)
        return [batch for batch, _ in made]

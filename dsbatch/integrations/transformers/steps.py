"""The Trainer's steps, from their loaded batches to their records. This is a `StepSource`."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from dsbatch.data.collating import padded_length, sequence_of
from dsbatch.device.memory import make_meter
from dsbatch.errors import DsbatchError, is_out_of_memory
from dsbatch.integrations.transformers.backend import TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.loss_checks import AsLoadedCheck, RegroupedCheck
from dsbatch.integrations.transformers.regrouper import Regrouper
from dsbatch.integrations.transformers.step_plan import AsLoadedPlan
from dsbatch.monitor.backend import StepConditions, StepOutcome
from dsbatch.monitor.controller import Controller, StepCounts
from dsbatch.monitor.oom import Unproven
from dsbatch.monitor.step_recorder import StepRecorder
from dsbatch.monitor.step_runner import StepRunner
from dsbatch.monitor.step_speedups import choose_grouping
from dsbatch.monitor.user_state import UserState
from dsbatch.policy.speedups import CHECKPOINTING, NAMES, PACKING
from dsbatch.records.run import Step


class OutOfMemoryAsLoaded(DsbatchError, torch.cuda.OutOfMemoryError):
    """An OOM in batches that cannot be regrouped. Code that catches PyTorch's own error catches it too."""


class TrainerSteps:
    """Make it, and call `take`, on all ranks."""

    _plan: AsLoadedPlan

    def __init__(self, backend: TrainerBackend, controller: Controller, regrouper: Regrouper) -> None:
        self.backend = backend
        self._controller = controller
        self._regrouper = regrouper
        self.recorder = StepRecorder(self._regrouper.notes)
        self._runner = StepRunner(backend.ranks.rank, self._controller, backend.snapshot, self.recorder)
        make_meter(backend.device).keep_freed_memory()
        self._packs_samples = False

    def take(self, loaded: Sequence[LoadedBatch], data_seconds: float) -> torch.Tensor:
        """Returns this rank's loss as the Trainer sums it. Loading has taken `data_seconds`."""
        self._loaded = loaded
        self._runner.run(self.backend.trainer.state.global_step, self, data_seconds)
        return self._loss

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
            self.backend.control.drop_gradients()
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
        for batch, positions in made:
            sequence = sequence_of(batch.inputs)
            self._packs_samples |= sequence is not None and len(positions) > 1 and sequence.shape[:1] == (1,)
            if not self._packs_samples:
                longest = self._plan.lengths[positions].max()
                self._controller.measurer.note_padding(longest, padded_length(batch.inputs, len(positions)))
        return [batch for batch, _ in made]

"""One optimizer step of the Trainer under the `TokenController`, from its loaded batches to its record."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dsbatch.data.collating import CollateFn, padded_length, sequence_of
from dsbatch.device import glibc_heap
from dsbatch.errors import DsbatchError, is_out_of_memory
from dsbatch.integrations.transformers.backend import TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.loss_checks import AsLoadedCheck, RegroupedCheck
from dsbatch.integrations.transformers.regrouper import Regrouper
from dsbatch.integrations.transformers.step_plan import AsLoadedPlan
from dsbatch.jobs.budget import Budget
from dsbatch.monitor.oom import DroppedStep
from dsbatch.monitor.token_controller import TokenController
from dsbatch.monitor.user_state import UserState
from dsbatch.policy.regrouping import Grouping
from dsbatch.policy.state import SizeLimits
from dsbatch.records.run import Step


class OutOfMemoryAsLoaded(DsbatchError, torch.cuda.OutOfMemoryError):
    """An OOM in batches that cannot be regrouped. Code that catches PyTorch's own error catches it too."""


class TrainerSteps:
    """Make it, and call `take`, on all ranks."""

    def __init__(
        self,
        backend: TrainerBackend,
        budget: Budget,
        limits: SizeLimits,
        collate_fn: CollateFn | None,
        length_fn: Callable[[Any], Any] | None,
        loss_kind: str,
    ) -> None:
        self.backend = backend
        self._controller = TokenController(backend, budget, limits)
        self._regrouper = Regrouper(backend, limits, collate_fn, length_fn, loss_kind)
        if backend.device.type == "cpu":
            glibc_heap.keep_freed_memory()
        self._packs_samples = False
        self.notes = self._regrouper.notes
        """What limits the regrouping in this job."""

    def take(self, loaded: Sequence[LoadedBatch], data_seconds: float) -> tuple[torch.Tensor, Step]:
        """This rank's loss as the Trainer sums it, and the record. Loading has taken `data_seconds`."""
        backend, regrouper, step = self.backend, self._regrouper, self.backend.trainer.state.global_step
        self._controller.before_step(step)
        regrouper.begin(step, loaded)
        backend.take_snapshot()
        while True:
            plan = None
            self._has_run = False
            try:
                plan = regrouper.plan()
                loss = self._attempt(plan, len(loaded), data_seconds)
                regrouper.end()
                return loss, self._record(plan, loaded, loss, data_seconds)
            except DroppedStep as dropped:
                rank, finding = dropped.rank, dropped.unproven
            except RuntimeError as error:
                if (
                    is_out_of_memory(error) and plan and plan.rules.is_final
                ):  # This engine cannot drop a step.
                    raise OutOfMemoryAsLoaded(f"{error} {regrouper.reason}") from error
                raise
            finally:
                self._controller.abort_step()
            # Only outside the except block has the exception released the failed step's tensors.
            if self._has_run:
                backend.drop_gradients()
            backend.restore(with_user_state=finding is not None)
            if finding is not None:
                regrouper.after_finding(finding)
            elif plan and plan.rules.is_final:
                # accelerate's `find_executable_batch_size` knows an OOM by its first words.
                raise OutOfMemoryAsLoaded(
                    f"{backend.device.type.upper()} out of memory. Rank {rank} has no room for a batch of "
                    f"step {step}, so lower per_device_train_batch_size or use gradient checkpointing. "
                    f"{regrouper.reason}"
                )
            else:
                self._controller.on_oom(rank)
                regrouper.after_oom()

    def _attempt(self, plan: AsLoadedPlan, loaded_batches: int, data_seconds: float) -> torch.Tensor:
        backend, regrouper = self.backend, self._regrouper
        grouping, started_at = self._controller.regroup(plan.lengths, plan.rules), time.perf_counter()
        batches = self._micro_batches(plan, grouping)
        self._controller.start_step(data_seconds + time.perf_counter() - started_at)
        self._has_run = True
        if plan.rules.may_split:
            check = RegroupedCheck(regrouper.proof, batches, regrouper.check_state)
            backend.step(batches, check, is_regrouped=True)
            backend.counters.average([sum(map(len, slot)) for slot in grouping.slots], loaded_batches)
            return torch.stack([each.float() for each in check.losses]).sum(0)
        reading = AsLoadedCheck(regrouper.proof, batches) if regrouper.reads_as_loaded else None
        losses = backend.step(batches, reading, is_regrouped=False)
        if reading:
            regrouper.stop_for(reading.teach())
        return torch.stack([each.float() for each in losses]).sum(0)

    def _record(
        self, plan: AsLoadedPlan, loaded: Sequence[LoadedBatch], loss: torch.Tensor, data_seconds: float
    ) -> Step:
        samples, sizes = len(plan.lengths), self.backend.sizes
        record = self._controller.after_step(
            loss,
            samples,
            epoch=int(self.backend.trainer.state.epoch or 0),
            own_samples=sum(batch.count for batch in loaded),
            is_full=len(loaded) >= sizes.accumulation and 2 * samples > sizes.global_batch,
        )
        tokens = plan.unmasked_tokens or record.tokens
        record = replace(record, seconds=record.seconds + data_seconds, tokens=tokens)
        if self._packs_samples:
            record = replace(record, padded_tokens=tokens)
        if plan.rules.may_split:
            return record
        if reason := self._regrouper.reason:
            self.notes.add(reason)
        return replace(record, token_budget=None, change=None, as_loaded=reason)

    def _micro_batches(self, plan: AsLoadedPlan, grouping: Grouping) -> list[TrainerBatch]:
        collator_state = UserState(None, self._regrouper.collate_fn)
        try:
            made = plan.micro_batches(grouping)
        finally:
            collator_state.restore()
        for batch, positions in made:
            sequence = sequence_of(batch.inputs)
            self._packs_samples |= sequence is not None and len(positions) > 1 and sequence.shape[:1] == (1,)
            if not self._packs_samples:
                longest = plan.lengths[positions].max()
                self._controller.note_padding(longest, padded_length(batch.inputs, len(positions)))
        return [batch for batch, _ in made]

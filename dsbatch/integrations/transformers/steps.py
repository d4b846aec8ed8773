"""One optimizer step of the Trainer under the `TokenController`, from its loaded batches to its record."""

import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from dsbatch.data.collating import CollateFn, padded_length, sequence_of
from dsbatch.device import glibc_heap
from dsbatch.integrations.transformers.backend import TrainerBackend, TrainerBatch
from dsbatch.integrations.transformers.loading import LoadedBatch
from dsbatch.integrations.transformers.probe import LossProbe
from dsbatch.integrations.transformers.samples import RawSamples, Rows, StepSamples, why_not_collated_again
from dsbatch.integrations.transformers.step_plan import StepPlan
from dsbatch.jobs.budget import Budget
from dsbatch.monitor.oom import DroppedStep
from dsbatch.monitor.token_controller import TokenController
from dsbatch.policy.loss_kinds import TOKEN_MEANS
from dsbatch.policy.regrouping import Grouping
from dsbatch.policy.state import SizeLimits
from dsbatch.records.run import Step

_AS_LOADED = "So dsbatch runs the batches as they were loaded, and only measures them."


class TrainerSteps:
    """Make it, and call `take`, on all ranks."""

    def __init__(
        self,
        backend: TrainerBackend,
        budget: Budget,
        limits: SizeLimits,
        collate_fn: CollateFn | None,
        length_fn: Callable[[Any], Any] | None,
    ) -> None:
        self.backend, self._collate_fn, self._length_fn = backend, collate_fn, length_fn
        self._controller, self._probe = TokenController(backend, budget, limits), LossProbe(backend)
        if backend.device.type == "cpu":
            glibc_heap.keep_freed_memory()
        self._is_collator_checked = self._packs_samples = False
        self._same_sizes = _may_gather_by_sample(backend.trainer)
        self.notes: list[str] = []
        """What limits the regrouping in this job."""

    def take(self, loaded: Sequence[LoadedBatch], data_seconds: float) -> tuple[torch.Tensor, Step]:
        """This rank's loss as the Trainer sums it, and the record. Loading has taken `data_seconds`."""
        backend, controller, trainer = self.backend, self._controller, self.backend.trainer
        plan = self._plan(loaded)
        backend.recovers = backend.can_recover and plan.rules.may_split
        controller.before_step(trainer.state.global_step)
        backend.take_snapshot()
        while True:
            grouping, started_at = controller.regroup(plan.lengths, plan.rules), time.perf_counter()
            batches = self._micro_batches(plan, grouping)
            try:
                controller.start_step(data_seconds + time.perf_counter() - started_at)
                loss = backend.step(batches)
                break
            except DroppedStep as dropped:
                rank = dropped.rank
            finally:
                controller.abort_step()
            # Only outside the except block has the exception released the failed step's tensors.
            del batches
            backend.forget_step()
            controller.on_oom(rank)
        if plan.rules.may_split:
            backend.counters.average([sum(map(len, slot)) for slot in grouping.slots], len(loaded))
        samples, sizes = len(plan.lengths), backend.sizes
        record = controller.after_step(
            loss,
            samples,
            epoch=int(trainer.state.epoch or 0),
            own_samples=sum(batch.count for batch in loaded),
            is_full=len(loaded) >= sizes.accumulation and 2 * samples > sizes.global_batch,
        )
        tokens = plan.unmasked_tokens or record.tokens
        record = replace(record, seconds=record.seconds + data_seconds, tokens=tokens)
        if self._packs_samples:
            record = replace(record, padded_tokens=tokens)
        return loss, record if plan.rules.may_split else replace(record, token_budget=None, change=None)

    def _plan(self, loaded: Sequence[LoadedBatch]) -> StepPlan:
        backend, probe = self.backend, self._probe
        samples, can_split = self._samples_of(loaded)
        if can_split:
            probe.update(loaded, samples)
        else:
            self._note(f"The batches cannot be split into their samples. {_AS_LOADED}")
        if probe.obstacle:
            self._note(f"The loss depends on how the samples are grouped: {probe.obstacle}. {_AS_LOADED}")
        elif probe.kind in TOKEN_MEANS:
            self._note(
                "The loss depends on how the samples are grouped, as it is a mean over one micro-batch's "
                "tokens. So dsbatch splits the loaded batches, but does not mix them. A loss that divides by "
                "num_items_in_batch can be regrouped freely, which is faster."
            )
        return StepPlan(
            loaded,
            samples,
            probe.kind if can_split else None,
            backend.ranks,
            same_sizes=self._same_sizes,
            shares_items=backend.trainer.args.average_tokens_across_devices,
        )

    def _samples_of(self, loaded: Sequence[LoadedBatch]) -> tuple[StepSamples, bool]:
        """The samples, and whether all ranks can form other micro-batches of theirs."""
        ranks, cause = self.backend.ranks, None
        if not self._is_collator_checked:
            causes = ranks.gather_objects(why_not_collated_again(loaded[0], self._collate_fn))
            self._is_collator_checked, cause = True, next(filter(None, causes), None)
            self._collate_fn = None if cause else self._collate_fn
        if self._collate_fn and all(ranks.gather([all(batch.samples for batch in loaded)])[0]):
            return RawSamples(loaded, self._collate_fn, self._length_fn), True
        rows = Rows(loaded, self.backend.sizes.micro_batch)
        can_split = all(ranks.gather([rows.can_split])[0])
        if cause and can_split:
            self._note(f"dsbatch splits and joins the batches by rows, and keeps their padding, as {cause}.")
        return rows, can_split

    def _micro_batches(self, plan: StepPlan, grouping: Grouping) -> list[TrainerBatch]:
        made = plan.micro_batches(grouping)
        for batch, positions in made:
            sequence = sequence_of(batch.inputs)
            self._packs_samples |= sequence is not None and len(positions) > 1 and sequence.shape[:1] == (1,)
            if not self._packs_samples:
                longest = plan.lengths[positions].max()
                self._controller.note_padding(longest, padded_length(batch.inputs, len(positions)))
        return [batch for batch, _ in made]

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            if self.backend.ranks.rank == 0:
                warnings.warn(note, stacklevel=1)


def _may_gather_by_sample(trainer: Any) -> bool:
    """TRL's DPO trainer gathers a value for each sample, and any other code than the Trainer's own may."""
    methods = type(trainer).training_step, trainer.compute_loss
    is_stock = all(getattr(each, "__module__", None) == "transformers.trainer" for each in methods)
    return not is_stock or trainer.compute_loss_func is not None

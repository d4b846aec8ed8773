"""Activation checkpointing where steps are not regrouped.

It is turned on for a micro-batch that does not fit and cannot be smaller. Of the blocks that are then
checkpointed, or that the job checkpoints itself, `BlockRelease` recomputes as few as it can.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np

from dsbatch.batch import micro_batch_choices
from dsbatch.models.checkpointing import Block
from dsbatch.monitor.backend import ResizingBackend
from dsbatch.monitor.block_release import BlockRelease
from dsbatch.monitor.controller import Controller
from dsbatch.monitor.gradient_proof import GradientProof
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.speedups import CHECKPOINTING
from dsbatch.records.run import Step

_HEADROOM = 1.05


class CheckpointingSwitch:
    """A `StepHook`. Each switch leaves the engine at its smallest micro-batch, to be measured again."""

    def __init__(
        self,
        backend: ResizingBackend,
        controller: Controller,
        note: Callable[[str], None],
        speedups: frozenset[str] | None,
        proof: GradientProof | None,
    ) -> None:
        """`speedups` is None for "auto". A BatchNorm group gets checkpointing whatever it lists."""
        self._is_allowed = speedups is None or CHECKPOINTING in speedups
        self._is_timed = speedups is None
        self._keeps_own = False
        self._backend = backend
        self._controller = controller
        self._note = note
        self._proof = proof
        self._undo = ExitStack()
        self.is_on = False
        self._last_peak_bytes: Sequence[int] = ()
        self._needed_bytes: np.ndarray | None = None
        self._release = self._release_of(backend.checkpointed_blocks())

    def before_step(self, step: int) -> None:
        if self._needed_bytes is not None and (self._needed_bytes <= self._controller.budgets_at(step)).all():
            self.turn_off()
            self._release = self._release_of([] if self._keeps_own else self._backend.checkpointed_blocks())
            self._start_again("the budget has room again without activation checkpointing")
        if self._may_change:
            self._release.before_step(step)

    def after_step(self, record: Step) -> Step:
        release = self._release
        release.after_step(record)
        self._last_peak_bytes = record.peak_bytes
        if not self.is_on and not release.has_plain_blocks:
            return record
        speedups = {**(record.speedups or {}), CHECKPOINTING: None if self.is_on else release.gain}
        return replace(record, speedups=speedups, checkpointed_layers=release.recomputed_blocks)

    def before_resize(self) -> None:
        self._release.before_resize()

    def keep_the_jobs_own(self) -> None:
        """From now on, recompute every block that the job itself checkpoints."""
        self._keeps_own = True
        if self._release.has_plain_blocks:
            self._release.recompute_all(is_failure=False)
        self._release.close()

    def make_room(self, error: OutOfBudgetError, *, is_oom: bool) -> None:
        """Turn checkpointing on. If that is not possible, raise `error` with the group that would fit."""
        if self._release.has_plain_blocks:
            self._release.recompute_all(is_failure=is_oom)
            return
        group = self._controller.limits.multiple_of
        if group == 1 and not (self._is_allowed and self._may_change):
            raise error
        blocks = [] if self.is_on else self._backend.turn_on_checkpointing(self._undo)
        if not any(self._backend.ranks.gather([len(blocks)])[0]):
            advice = self._advice(is_measured=not is_oom) if group > 1 else ""
            tried = "Activation checkpointing was on." if self.is_on else ""
            raise OutOfBudgetError(" ".join(filter(None, (str(error), tried, advice)))) from None
        self.is_on = True
        self._release.close()
        self._release = self._release_of(blocks)
        self._needed_bytes = None if is_oom else _HEADROOM * np.array(self._last_peak_bytes)
        smallest = f"a BatchNorm group of {group}" if group > 1 else "the smallest micro-batch"
        self._note(f"Activation checkpointing was turned on, as {smallest} did not fit.")
        self._start_again(f"{smallest}, with activation checkpointing")

    def fit_kept_sizes(self, step: int) -> None:
        """Where the sizes cannot shrink, turn checkpointing on if the last step exceeds this one's budget."""
        if self.is_on or self._release.has_plain_blocks or not self._last_peak_bytes:
            return
        if (self._last_peak_bytes > self._controller.budgets_at(step)).any():
            with suppress(OutOfBudgetError):
                self.make_room(OutOfBudgetError(), is_oom=False)

    def turn_off(self) -> None:
        self._release.close()
        self._undo.close()
        self.is_on = False
        self._needed_bytes = None

    @property
    def _may_change(self) -> bool:
        return self._backend.recovers or self._backend.grows_by_prediction

    def _release_of(self, blocks: list[Block]) -> BlockRelease:
        is_wanted = self._is_allowed and self._controller.has_budget
        return BlockRelease(
            self._backend,
            self._controller,
            blocks if is_wanted else [],
            self._must_stay,
            is_timed=self._is_timed,
        )

    def _must_stay(self) -> bool:
        """Fewer recomputed blocks may cost a replay, which cannot put an iterator's items back."""
        return self._backend.needs_own_checkpointing or bool(self._proof and self._proof.has_iterator)

    def _start_again(self, message: str) -> None:
        sizes = self._controller.start_again(1, "memory", message)
        self._backend.resize(sizes)  # It also releases any CUDA graphs.

    def _advice(self, *, is_measured: bool) -> str:
        group = self._controller.limits.multiple_of
        cause = f"No micro-batch can be smaller than BatchNorm's group of {group} samples."
        smaller = [size for size in micro_batch_choices(self._backend.sizes.per_rank, 2) if size < group]
        if not smaller:
            return cause
        fitting = self._controller.largest_fitting(smaller) if is_measured else None
        outlook = "is predicted to fit" if fitting else "is the next to try"
        return f'{cause} "batch_norm_group": {fitting or smaller[-1]} {outlook}, and changes what is learned.'

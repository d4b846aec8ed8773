"""Activation checkpointing as the last resort, for a micro-batch that does not fit and cannot be smaller."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from dsbatch.batch import micro_batch_choices
from dsbatch.models.checkpointing import turn_on_checkpointing
from dsbatch.monitor.backend import SteppingBackend
from dsbatch.monitor.controller import Controller
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.speedups import CHECKPOINTING
from dsbatch.records.run import Step

_HEADROOM = 1.05


class CheckpointingSwitch:
    """A `StepHook`. Each switch leaves the engine at its smallest micro-batch, to be measured again."""

    def __init__(
        self,
        backend: SteppingBackend,
        controller: Controller,
        note: Callable[[str], None],
        *,
        is_allowed: bool,
    ) -> None:
        """A BatchNorm group gets checkpointing whether or not it `is_allowed`."""
        self._is_allowed = is_allowed
        self._backend = backend
        self._controller = controller
        self._note = note
        self._undo = ExitStack()
        self.is_on = False
        self._last_peak_bytes: Sequence[int] = ()
        self._needed_bytes: np.ndarray | None = None

    def before_step(self, step: int) -> None:
        if self._needed_bytes is not None and (self._needed_bytes <= self._controller.budgets_at(step)).all():
            self.turn_off()
            self._start_again("the budget has room again without activation checkpointing")

    def after_step(self, record: Step) -> Step:
        self._last_peak_bytes = record.peak_bytes
        return (
            replace(record, speedups={**(record.speedups or {}), CHECKPOINTING: None})
            if self.is_on
            else record
        )

    def make_room(self, error: OutOfBudgetError, *, is_oom: bool) -> None:
        """Turn checkpointing on. If that is not possible, raise `error` with the group that would fit."""
        group = self._controller.limits.multiple_of
        if group == 1 and not (self._is_allowed and self._backend.recovers):
            raise error
        has_blocks = not self.is_on and turn_on_checkpointing(self._backend.module, self._undo)
        if not any(self._backend.ranks.gather([has_blocks])[0]):
            advice = self._advice(is_measured=not is_oom) if group > 1 else ""
            tried = "Activation checkpointing was on." if self.is_on else ""
            raise OutOfBudgetError(" ".join(filter(None, (str(error), tried, advice)))) from None
        self.is_on = True
        self._needed_bytes = None if is_oom else _HEADROOM * np.array(self._last_peak_bytes)
        smallest = f"a BatchNorm group of {group}" if group > 1 else "the smallest micro-batch"
        self._note(f"Activation checkpointing was turned on, as {smallest} did not fit.")
        self._start_again(f"{smallest}, with activation checkpointing")

    def turn_off(self) -> None:
        self._undo.close()
        self.is_on = False
        self._needed_bytes = None

    def _start_again(self, message: str) -> None:
        sizes = self._backend.sizes
        if not self._controller.keeps_sizes:
            self._controller.rebind(self._backend)
            sizes = self._controller.move_near(sizes.global_batch, 1, "memory", message)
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

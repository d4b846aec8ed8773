"""Activation checkpointing for a BatchNorm group that does not fit, as no micro-batch can be smaller."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack

import numpy as np

from dsbatch.batch import micro_batch_choices
from dsbatch.models.checkpointing import turn_on_checkpointing
from dsbatch.monitor.backend import SteppingBackend
from dsbatch.monitor.controller import Controller
from dsbatch.policy.micro_batch import OutOfBudgetError

_HEADROOM = 1.05


class CheckpointingSwitch:
    """Make the same calls on all ranks. Each switch leaves the engine at one group, to be measured again."""

    def __init__(self, backend: SteppingBackend, note: Callable[[str], None]) -> None:
        self._backend = backend
        self._note = note
        self._undo = ExitStack()
        self.is_on = False
        self._needed_bytes: np.ndarray | None = None

    def make_room(
        self, controller: Controller, error: OutOfBudgetError, peak_bytes: Sequence[int] | None
    ) -> None:
        """Turn checkpointing on. If that is not possible, raise `error` with the group that would fit.

        `peak_bytes` is what each rank took in the last step, or None if the error is an OOM.
        """
        group = controller.limits.multiple_of
        has_blocks = not self.is_on and turn_on_checkpointing(self._backend.module, self._undo)
        if not any(self._backend.ranks.gather([has_blocks])[0]):
            advice = self._advice(controller, is_measured=peak_bytes is not None)
            raise OutOfBudgetError(f"{error} {advice}") from None
        self.is_on = True
        self._needed_bytes = None if peak_bytes is None else _HEADROOM * np.array(peak_bytes)
        self._note(f"Activation checkpointing was turned on, as a BatchNorm group of {group} did not fit.")
        self._start_again(controller, "one BatchNorm group, with activation checkpointing")

    def turn_off_if_needless(self, controller: Controller, step: int) -> None:
        if self._needed_bytes is not None and (self._needed_bytes <= controller.budgets_at(step)).all():
            self.turn_off()
            self._start_again(controller, "the budget has room again without activation checkpointing")

    def turn_off(self) -> None:
        self._undo.close()
        self.is_on = False
        self._needed_bytes = None

    def _start_again(self, controller: Controller, message: str) -> None:
        controller.rebind(self._backend)
        self._backend.resize(controller.move_near(self._backend.sizes.global_batch, 1, "memory", message))

    def _advice(self, controller: Controller, *, is_measured: bool) -> str:
        group = controller.limits.multiple_of
        cause = f"No micro-batch can be smaller than BatchNorm's group of {group} samples."
        smaller = [size for size in micro_batch_choices(self._backend.sizes.per_rank, 2) if size < group]
        if not smaller:
            return cause
        fitting = controller.largest_fitting(smaller) if is_measured else None
        outlook = "is predicted to fit" if fitting else "is the next to try"
        return f'{cause} "batch_norm_group": {fitting or smaller[-1]} {outlook}, and changes what is learned.'

"""Stopping a run that has diverged, before it replaces a good checkpoint with a useless one."""

from pathlib import Path
from typing import Any, NoReturn

from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.weights import has_finite_weights
from dsbatch.records import checkpoints
from dsbatch.records.run import Step

_MAX_UPDATES = 3
_MAX_SKIPPED_STEPS = 10
"""fp16 skips a step whose loss overflows. Its weights are intact, and other samples may not overflow."""


class DivergenceGuard:
    """Call each method on all ranks. They raise on all ranks at once."""

    def __init__(self, engine: Any, output_dir: Path) -> None:
        self._engine, self._output_dir = engine, output_dir
        self.count = 0
        """The steps whose loss was not finite."""
        self._streak: list[Step] = []

    @property
    def is_suspect(self) -> bool:
        """True while the latest loss is not finite."""
        return bool(self._streak)

    def observe(self, step: Step) -> None:
        if step.loss is not None:
            self._streak.clear()
            return
        self.count += 1
        self._streak.append(step)
        updates = sum(not each.skipped for each in self._streak)
        if updates >= _MAX_UPDATES or len(self._streak) >= _MAX_SKIPPED_STEPS:
            self._stop(self._describe_streak())
        self.check_weights(step.step + 1)

    def check_end(self, steps_done: int) -> None:
        if len(self._streak) >= min(_MAX_UPDATES, max(1, steps_done)):
            self._stop(self._describe_streak())
        self.check_weights(steps_done)

    def check_weights(self, steps_done: int) -> None:
        if not all(world().gather([has_finite_weights(self._engine)])[0]):
            cause = f"the weights are not finite after {steps_done} steps"
            self._stop(f"{self._describe_streak()}, and neither are the weights" if self._streak else cause)

    def _describe_streak(self) -> str:
        return f"the loss is not finite (NaN or infinite) from step {self._streak[0].step} on"

    def _stop(self, cause: str) -> NoReturn:
        saved = checkpoints.listed(self._output_dir)
        kept = f"The last checkpoint with finite weights is {saved[0]}." if saved else "It has no checkpoint."
        fix = "Lower the learning rate, set gradient_clipping, or check the data and the loss."
        raise DsbatchError(world().gather_objects(f"The run has diverged: {cause}. {kept} {fix}")[0])

"""The learning rate in elastic mode: scaled to the global batch, on a schedule that counts samples."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from dsbatch.policy.elasticity import Elasticity


class EngineLrScaler:
    def __init__(self, engine: Any, elasticity: Elasticity, reference: int, scheduler: Any = None) -> None:
        """`reference` is the global batch that the rate and the schedule were written for.

        `scheduler` is one that the engine does not know.
        """
        self._scheduler = scheduler
        self._engine, self.elasticity, self.reference = engine, elasticity, reference
        self.samples = 0
        """The number of samples in the steps for which DeepSpeed would have advanced its scheduler."""

    @contextmanager
    def step(self, global_batch: int, samples: int) -> Iterator[None]:
        """Scale the rate for one step. It is restored afterwards, as many schedulers compute from it."""
        engine, factor = self._engine, self.elasticity.lr_factor(global_batch, self.reference)
        groups = engine.optimizer.param_groups
        rates, skipped = [group["lr"] for group in groups], engine.skipped_steps
        scheduler, engine.lr_scheduler = engine.lr_scheduler, None
        for group in groups:
            group["lr"] = group["lr"] * factor
        try:
            yield
        finally:
            engine.lr_scheduler = scheduler
            for group, rate in zip(groups, rates, strict=True):
                group["lr"] = rate
        if engine.skipped_steps == skipped:
            before, self.samples = self.samples, self.samples + samples
            for each in (scheduler, self._scheduler):
                advance(each, self.samples // self.reference - before // self.reference)


def advance(scheduler: Any, steps: int) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
        for _ in range(steps if scheduler else 0):
            scheduler.step()

"""TRL's GRPO generates inside `training_step`. dsbatch does that first, so that no replay repeats it."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from dsbatch.overrides import override


def generated(trainer: Any, prompts: Any) -> dict[str, Any]:
    """The scored completions that a call of `training_step` with these prompts would train on."""
    trainer.model_wrapped.train()
    inputs = dict(trainer._prepare_inputs(prompts))
    trainer._step += 1
    return inputs


@contextmanager
def without_generation(trainer: Any) -> Iterator[None]:
    """For a step's calls of `training_step`, which then take what `generated` has returned."""
    metrics = trainer._metrics["train"]
    earlier_seconds = list(metrics.get("step_time", ()))
    started_at = time.perf_counter()
    with ExitStack() as undo:
        override(undo, trainer, _prepare_inputs=lambda inputs: inputs, _step=trainer._step)
        yield
    metrics["step_time"] = [*earlier_seconds, time.perf_counter() - started_at]

"""A pipeline schedule with one more instruction, which computes the deferred weight gradients.

It comes after a stage has sent its last gradient, so it fills the bubble in which the stage would wait for
those before it.
"""

from collections.abc import Iterable, Iterator
from typing import Any

from deepspeed.runtime.pipe import schedule
from torch import nn

from dsbatch.models.deferred_gradients import DeferredGradients


class WeightGradients(schedule.PipeInstruction):  # type: ignore[misc]
    """Compute the weight gradients that the step's backward passes have left out."""


class _DeferringSchedule(schedule.TrainSchedule):  # type: ignore[misc]
    def steps(self) -> Iterator[list[Any]]:
        for instructions in super().steps():
            kinds = list(map(type, instructions))
            if schedule.ReduceTiedGrads in kinds:
                instructions.insert(kinds.index(schedule.ReduceTiedGrads), WeightGradients())
            yield instructions


def defer_weight_gradients(engine: Any, modules: Iterable[nn.Module]) -> None:
    """The engine must be a pipeline in fp32 at ZeRO 0, where nothing reads a gradient during backward."""
    deferred, run = DeferredGradients(lambda: engine.micro_batches), engine._exec_schedule
    deferred.install(modules)

    def run_deferring(stock: Any) -> None:
        is_training = type(stock) is schedule.TrainSchedule
        try:
            run(
                _DeferringSchedule(stock.micro_batches, stock.stages, stock.stage_id)
                if is_training
                else stock
            )
        finally:
            deferred.clear()  # A step that was dropped has left some.

    engine._exec_schedule = run_deferring
    engine._INSTRUCTION_MAP = engine._INSTRUCTION_MAP | {WeightGradients: lambda _: deferred.compute()}

"""What the monitor needs of the framework that trains."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, SupportsFloat

import torch
from torch import nn

from dsbatch.batch import Sizes
from dsbatch.device.timer import StepTimer
from dsbatch.records.run import Step
from dsbatch.records.step_breakdown import PipelinePosition


class Backend(ABC):
    """Every method is called on all ranks, between steps."""

    module: nn.Module
    """This rank's part of the model."""
    optimizer: Any
    device: torch.device
    dtype: torch.dtype
    """Of a batch's floats."""
    in_flight = 1
    """Micro-batches whose activations this rank holds at once."""
    accumulation_unit = 1
    recovers = False
    """Whether a step that runs out of memory ends in `DroppedStep` on all ranks."""
    memory_limit: AbstractContextManager[None] = nullcontext()
    """Set by the monitor. It is entered only around work whose OOM error ends in `DroppedStep`."""
    was_skipped = False
    """Whether the last step made no update, because its fp16 gradients overflowed."""
    position = PipelinePosition()
    untimed_part = "compute"
    """What a step's time counts as, where the timer is told nothing else."""

    @cached_property
    def timer(self) -> StepTimer:
        return StepTimer(self.device)

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @property
    @abstractmethod
    def lr(self) -> float: ...

    @abstractmethod
    def resize(self, sizes: Sizes) -> None: ...

    @abstractmethod
    def step(self, batches: Iterator[Any], weights: Sequence[float] | None, samples: int) -> SupportsFloat:
        """One optimizer step. The mean of the results over all ranks is the step's loss.

        The result may be a tensor on the device. By the time that it has been read, the step is complete.

        With `weights` for their losses, the micro-batches are that many, and may differ in size.
        """

    def forget_step(self) -> None:  # noqa: B027
        """After `DroppedStep`."""

    def announce(self, step: Step) -> None:  # noqa: B027
        """To the framework's own logs."""

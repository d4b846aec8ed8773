"""What `dsbatch verify` does, and what it found. Free of torch."""

from dataclasses import dataclass

LEARNING_RATE = 0.01


@dataclass(frozen=True)
class Difference:
    layer: int
    parameter: str
    error: float
    """The error of the update, as a fraction of plain PyTorch's update."""
    scale: float
    """The size of the update divided by the size of plain PyTorch's."""


@dataclass(frozen=True)
class ComparedStep:
    micro_batch: int
    loss: float | None
    plain_loss: float | None
    loss_matches: bool
    largest_error: float
    """The largest error among the updates that are large enough to be distinguished from rounding."""
    differences: list[Difference]
    """The parameters whose updates differ, in the order of the layers."""
    whole_batch_error: float | None = None
    """The relative error of plain PyTorch's gradient over micro-batches, against the step as one batch."""
    grouping: str | None = None
    """What makes the result depend on the micro-batch, if anything but BatchNorm does."""

    @property
    def ok(self) -> bool:
        return self.loss_matches and not self.differences and not self.grouping


@dataclass(frozen=True)
class Verification:
    stages: int
    cuts: list[int]
    data_parallel: int
    parameters: int
    steps: list[ComparedStep]
    notes: list[str]

    @property
    def ok(self) -> bool:
        return all(step.ok for step in self.steps)

    @property
    def first_difference(self) -> Difference | None:
        return next((each for step in self.steps for each in step.differences), None)

"""What a `Monitor` needs from its data source."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from dsbatch.batch import Sizes


class StepBatches(NamedTuple):
    """One rank's micro-batches of one optimizer step. All ranks get the same number of them."""

    batches: Iterator[Any]
    weights: list[float]
    """For each micro-batch, the factor on its mean loss that makes all samples of the step count equally.

    It is 0 for a placeholder batch, which a rank runs when a short step has left it without samples.
    """
    samples: int
    """The number of samples in the step, over all ranks."""
    counts: list[int]
    """The number of samples in each micro-batch."""
    is_full: bool
    """False if the step is shorter than is usual at these sizes, as the last of an epoch may be."""


class StepSamples(NamedTuple):
    own: Iterator[Any]
    """This data-parallel rank's samples."""
    counts: list[int]
    """The number of samples on each data-parallel rank."""
    is_full: bool


class BatchSource(Protocol):
    """A source gives the same samples at any micro-batch until `commit`, so that a step can be replayed."""

    @property
    def epoch(self) -> int:
        """The number of completed epochs."""

    @property
    def samples_done(self) -> int:
        """The number of committed samples, over all epochs and ranks."""

    def has_step(self, sizes: Sizes) -> bool:
        """Call it on all ranks before each step. If it returns False, the epoch has ended."""

    def micro_batches(self, sizes: Sizes) -> StepBatches: ...

    def samples(self, sizes: Sizes) -> StepSamples:
        """In place of `micro_batches`, for a caller that groups the samples itself."""

    def collated(self, samples: list[Any], number: int) -> Any:
        """That micro-batch of the step. Its random numbers are the same on all of a pipeline's stages."""

    def keep_groups_of(self, size: int) -> None:
        """Give a rank the same groups of that many samples at any micro-batch. A stream cannot."""

    def commit(self) -> None:
        """Advance the data position past the samples that `micro_batches` or `samples` returned last."""

    def check_sizes(self, sizes: Sizes) -> None:
        """Raise `SettingError` if the source cannot give steps of these sizes."""

    def steps_until(self, epochs: int, sizes: Sizes) -> int:
        """The steps from here until that many epochs are complete."""

    def state_dict(self) -> dict[str, Any]:
        """The data position. It is the same on all ranks, and valid at any batch sizes."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

    def close(self) -> None:
        """End any worker processes."""

"""What a `Monitor` needs of its data."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from dsbatch.batch import Sizes


class StepBatches(NamedTuple):
    """One rank's micro-batches of one optimizer step. All ranks get equally many."""

    batches: Iterator[Any]
    weights: list[float]
    """For each, the factor on its mean loss that makes all samples of the step count alike.

    It is 0 for a stand-in that a rank runs because a short step has left it without samples.
    """
    samples: int
    """Over all ranks."""
    own_samples: int
    is_full: bool
    """False if the step is shorter than is usual at these sizes, as the last of an epoch may be."""


class BatchSource(Protocol):
    """It gives the same samples at any micro-batch until `commit`, so that a step can be replayed."""

    @property
    def epoch(self) -> int:
        """The passes over the data that are complete."""

    @property
    def samples_done(self) -> int:
        """Over all epochs and ranks."""

    def micro_batches(self, sizes: Sizes) -> StepBatches: ...

    def commit(self) -> None:
        """Move past the samples that `micro_batches` gave last."""

    def check_sizes(self, sizes: Sizes) -> None:
        """Raise `SettingError` if it cannot give steps of these sizes."""

    def steps_until(self, epochs: int, sizes: Sizes) -> int:
        """The steps from here until that many epochs are complete."""

    def state_dict(self) -> dict[str, int]:
        """The data position. It is the same on all ranks, and holds at any sizes and world size."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None: ...

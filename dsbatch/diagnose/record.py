"""What `diagnose` measures."""

from dataclasses import dataclass, field
from typing import Any

from dsbatch.batch import Sizes


@dataclass(frozen=True)
class VariantRun:
    """Some timed steps of the job, or of a variant."""

    kind: str
    """`own`, `synthetic`, `workers`, `larger`, `smaller`, `accumulated` or `recut`."""
    micro_batch: int
    accumulation: int
    data_parallel: int
    cuts: list[int]
    seconds_per_step: float
    split_seconds: dict[str, list[float]]
    peak_bytes: list[int]
    num_workers: int = 0

    @property
    def sizes(self) -> Sizes:
        return Sizes(self.micro_batch, self.accumulation, self.data_parallel)

    @property
    def samples_per_second(self) -> float:
        return self.sizes.global_batch / self.seconds_per_step


@dataclass(frozen=True)
class DiagnosisRuns:
    """The results of one launch. The first of `runs` is the unchanged job."""

    runs: list[VariantRun]
    dataset_length: int
    machine: dict[str, Any]
    same_work_seconds: list[float] = field(default_factory=list)
    """Each rank's time for the whole model. Measured only in a pipeline with data-parallel size 1."""
    gpus: list[dict[str, Any]] = field(default_factory=list)
    """For each rank, what NVML reported during the steps of the unchanged job."""

"""A job's verdict, and how it scales from one rank."""

import math
from dataclasses import asdict, dataclass
from typing import Any

from dsbatch.diagnose.bottlenecks import Cause, verdict_as_dict
from dsbatch.diagnose.record import DiagnosisRuns, VariantRun


@dataclass(frozen=True)
class Diagnosis:
    found: DiagnosisRuns
    alone: VariantRun | None
    """The job on one rank."""
    causes: list[Cause]
    notes: list[str]

    def scaling(self) -> dict[str, Any] | None:
        if not self.alone:
            return None
        own, length = self.found.runs[0], self.found.dataset_length
        speed_up = own.samples_per_second / self.alone.samples_per_second
        sides = {
            name: {
                "ranks": len(run.peak_bytes),
                "samples_per_second": run.samples_per_second,
                "seconds_per_epoch": length / run.samples_per_second,
                "global_batch": run.sizes.global_batch,
                "updates_per_epoch": math.ceil(length / run.sizes.global_batch),
            }
            for name, run in (("one_rank", self.alone), ("all_ranks", own))
        }
        return {"speed_up": speed_up, "efficiency": speed_up / len(own.peak_bytes), **sides}

    def as_dict(self) -> dict[str, Any]:
        return {
            **verdict_as_dict(self.causes, self.found.runs[0]),
            "scaling": self.scaling(),
            "notes": self.notes,
            **asdict(self.found),
        }

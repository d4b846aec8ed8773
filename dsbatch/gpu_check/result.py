"""What the checks found. Free of torch."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from dsbatch.gpu_check.setup import CheckSetup

Status = Literal["passed", "missed", "measured", "skipped", "failed"]


@dataclass(frozen=True)
class CheckResult:
    status: Status
    """`failed` is a wrong result. `missed` is a speed or an accuracy short of its target. At the small size
    those have no target, and are only `measured`."""
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    seconds: float | None = None

    @classmethod
    def of(cls, faults: Mapping[str, object], summary: str, **figures: Any) -> "CheckResult":
        """The check fails if any of `faults` is true, and the summary then names those."""
        found = [fault for fault, is_there in faults.items() if is_there]
        return cls("failed" if found else "passed", "; ".join([*found, summary]), figures)

    @classmethod
    def against_target(
        cls, setup: CheckSetup, is_met: bool, summary: str, target: str, **figures: Any
    ) -> "CheckResult":
        if setup.is_small:
            return cls("measured", summary, figures)
        return cls("passed" if is_met else "missed", f"{summary} (target {target})", figures)


@dataclass(frozen=True)
class GpuReport:
    setup: CheckSetup
    driver: str | None
    machine: dict[str, Any] | None
    """None if no check got as far as starting its ranks."""
    seconds: int
    results: dict[str, CheckResult]
    """By the check's name."""
    warnings: list[str]

    @property
    def ok(self) -> bool:
        return all(result.status != "failed" for result in self.results.values())

    @property
    def ranks_share_a_gpu(self) -> bool:
        return self.setup.gpus == 1

    def as_dict(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "device": self.setup.device,
            "gpus": self.setup.gpus,
            "small": self.setup.is_small,
            "ranks_share_a_gpu": self.ranks_share_a_gpu,
            "driver": self.driver,
            "machine": self.machine,
            "seconds": self.seconds,
            "checks": [{"name": name, **asdict(result)} for name, result in self.results.items()],
            "warnings": self.warnings,
        }

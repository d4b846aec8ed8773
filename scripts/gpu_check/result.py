"""What a check found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

Status = Literal["passed", "missed", "measured", "skipped", "failed"]


@dataclass(frozen=True)
class Result:
    status: Status
    """`failed` is a wrong result. `missed` is a speed or an accuracy short of its target. On CPU ranks those
    have no target, and are only `measured`."""
    summary: str
    figures: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, faults: Mapping[str, object], summary: str, **figures: Any) -> "Result":
        """It fails if any of `faults` is true, and then names those."""
        found = [fault for fault, is_there in faults.items() if is_there]
        return cls("failed" if found else "passed", "; ".join([*found, summary]), figures)

    @classmethod
    def against_target(cls, device: str, is_met: bool, summary: str, **figures: Any) -> "Result":
        return cls("measured" if device == "cpu" else "passed" if is_met else "missed", summary, figures)

"""What a command asks of its ranks. Free of torch, as the parent process makes these.

The ranks run a request by calling `run(job, request, folder)` in its `module`.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

RESULT_FILE = "result.json"
"""What rank 0 writes into the task's folder."""


@dataclass(frozen=True)
class SweepRequest:
    module: ClassVar[str] = "dsbatch.plan.sweep_ranks"
    steps: int
    """Timed steps, after the warm-up."""
    memory_budget: Any
    """The budget in a job's own syntax. It is recorded beside the peaks, and does not limit them."""


@dataclass(frozen=True)
class PlanRequest:
    module: ClassVar[str] = "dsbatch.plan.ranks"
    micro_batches: list[int]
    precisions: list[str]
    """The precisions to profile besides the job's own."""


@dataclass(frozen=True)
class VerifyRequest:
    module: ClassVar[str] = "dsbatch.verify.ranks"
    steps: int
    loss_kind: str


@dataclass(frozen=True)
class DiagnoseRequest:
    module: ClassVar[str] = "dsbatch.diagnose.ranks"
    steps: int
    with_variants: bool = True
    """If false, only the job itself is timed."""


Request = SweepRequest | PlanRequest | VerifyRequest | DiagnoseRequest
_KINDS: dict[str, type[Request]] = {
    kind.module: kind for kind in (SweepRequest, PlanRequest, VerifyRequest, DiagnoseRequest)
}


def encode(request: Request, folder: Path) -> str:
    """The value of the ranks' `--task` flag."""
    return json.dumps({"module": request.module, "folder": str(folder), "request": asdict(request)})


def decode(text: str) -> tuple[Request, Path]:
    content = json.loads(text)
    return _KINDS[content["module"]](**content["request"]), Path(content["folder"])

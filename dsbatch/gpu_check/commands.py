"""The checks that run one of dsbatch's commands, as a user would."""

import json
import subprocess
import sys
from typing import Any

from dsbatch.errors import DsbatchError
from dsbatch.gpu_check.images import dataset_name
from dsbatch.gpu_check.models import SHALLOW_RESNET
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.units import format_bytes


def verify(setup: CheckSetup) -> CheckResult:
    """With the settings that are most sensitive to rounding."""
    settings = [
        "dsbatch.batch_norm_group=8",
        "dsbatch.channels_last=true",
        f"dsbatch.cuts=[{2 if setup.is_small else 6}]",
        "train_batch_size=64",
        "train_micro_batch_size_per_gpu=16",
    ]
    answer = _on_resnet18(setup, "verify", ["--gpus", "2", "--steps", "2"], settings)
    error = max(step["largest_error"] for step in answer["steps"])
    return CheckResult.of(
        {"the job differs from plain PyTorch": not answer["ok"]},
        f"updates within {error:.2g} of plain PyTorch's",
        largest_error=error,
        first_difference=answer["first_difference"],
    )


def plan(setup: CheckSetup) -> CheckResult:
    """Not on ranks that share a GPU, as their times mean nothing."""
    flags = ["--gpus", "2" if setup.gpus > 1 else "1", "--confirm", "1", "--cuda-graphs", "-o", "plan"]
    settings = []
    if setup.is_small:
        flags += ["--steps", "2"]
        settings += ["train_batch_size=16", "train_micro_batch_size_per_gpu=8"]
    candidates = _on_resnet18(setup, "plan", flags, settings)["candidates"]
    [best] = [candidate for candidate in candidates if candidate["predicted_seconds_per_step"] is not None]
    for candidate in candidates:
        if candidate.get("error"):
            return CheckResult("failed", f"the plan's best does not run: {candidate['error']}")
    seconds = best["seconds_per_step"]
    peak_bytes = max(best["peak_bytes"])
    time_error = best["predicted_seconds_per_step"] / seconds - 1
    memory_error = max(best["predicted_peak_bytes"]) / peak_bytes - 1
    return CheckResult.against_target(
        setup,
        abs(time_error) <= 0.10 and abs(memory_error) <= 0.03,
        f"predicted time {time_error:+.0%} of {1000 * seconds:.1f} ms, "
        f"peak {memory_error:+.1%} of {format_bytes(peak_bytes)}",
        "10% and 3%",
        candidate={key: value for key, value in best.items() if value is not None},
    )


def _on_resnet18(setup: CheckSetup, name: str, flags: list[str], settings: list[str]) -> Any:
    """The JSON answer of the command `name` for the ResNet18 template."""
    command = [sys.executable, "-m", "dsbatch", name, "--config", "resnet18-mnist", *flags]
    command += ["--device", setup.device, "--json", "--set", f"dsbatch.dataset={dataset_name(32)}"]
    if setup.is_small:
        command += ["--set", f"dsbatch.model={SHALLOW_RESNET}"]
    for setting in settings:
        command += ["--set", setting]
    ended = subprocess.run(command, cwd=setup.folder, stdout=subprocess.PIPE, text=True)
    try:
        answer = json.loads(ended.stdout)
    except ValueError:
        raise DsbatchError(f"dsbatch {name} exited {ended.returncode} with no answer.") from None
    if "error" in answer:
        raise DsbatchError(str(answer["error"]))
    return answer

"""The checks that run one of dsbatch's commands, as a user would."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

from dsbatch.errors import DsbatchError
from dsbatch.units import format_bytes
from scripts.gpu_check.result import Result

_RESNET = ["--config", "resnet18-mnist", "--set", "dsbatch.dataset=mnist-5k"]


def verify(device: str, gpus: int, folder: Path) -> Result:
    """With the settings that are most sensitive to rounding."""
    settings = ["dsbatch.batch_norm_group=8", "dsbatch.channels_last=true", "dsbatch.cuts=[6]"]
    settings += ["train_batch_size=64", "train_micro_batch_size_per_gpu=16"]
    flags = [word for setting in settings for word in ("--set", setting)]
    answer = _dsbatch(folder, "verify", *_RESNET, *flags, "--gpus", "2", "--steps", "2", "--device", device)
    error = max(step["largest_error"] for step in answer["steps"])
    return Result.of(
        {"the job differs from plain PyTorch": not answer["ok"]},
        f"updates within {error:.2g} of plain PyTorch's",
        largest_error=error,
        first_difference=answer["first_difference"],
    )


def plan(device: str, gpus: int, folder: Path) -> Result:
    """Not on ranks that share a GPU, as their times mean nothing."""
    flags = ["--gpus", str(min(gpus, 2) or 1), "--device", device, "--confirm", "1", "-o", "plan"]
    if device == "cpu":
        flags += ["--set", "train_batch_size=8", "--set", "train_micro_batch_size_per_gpu=4", "--steps", "2"]
    [best] = [each for each in _dsbatch(folder, "plan", *_RESNET, *flags)["candidates"] if _was_run(each)]
    if best.get("error"):
        return Result("failed", f"the plan's best does not run: {best['error']}")
    seconds, peak_bytes = best["seconds_per_step"], max(best["peak_bytes"])
    time_error = best["predicted_seconds_per_step"] / seconds - 1
    memory_error = max(best["predicted_peak_bytes"]) / peak_bytes - 1
    return Result.against_target(
        device,
        abs(time_error) <= 0.10 and abs(memory_error) <= 0.03,
        f"predicted time {time_error:+.0%} of {1000 * seconds:.1f} ms, "
        f"peak {memory_error:+.1%} of {format_bytes(peak_bytes)} (targets 10% and 3%)",
        candidate={key: value for key, value in best.items() if value is not None},
    )


def _was_run(candidate: dict[str, Any]) -> bool:
    return candidate["predicted_seconds_per_step"] is not None


def _dsbatch(folder: Path, *words: str) -> Any:
    command = [sys.executable, "-m", "dsbatch", *words, "--json"]
    ended = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True)
    try:
        answer = json.loads(ended.stdout)
    except ValueError:
        raise DsbatchError(f"dsbatch {words[0]} exited {ended.returncode} with no answer.") from None
    if "error" in answer:
        raise DsbatchError(str(answer["error"]))
    return answer

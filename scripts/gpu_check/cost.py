"""The monitor's cost, against plain DeepSpeed taking steps in turn in the same process."""

from dataclasses import replace
from pathlib import Path
from statistics import median

from benchmarks import short_steps
from benchmarks.short_steps import Case
from scripts.gpu_check.result import Result


def on_resnet18(device: str, folder: Path) -> Result:
    return _cost(device, short_steps.resnet18(device), rounds=20, steps=10)


def at_10_ms(device: str, folder: Path) -> Result:
    """Neither side reduces gradients, so that this is the monitor's own cost."""
    return _cost(device, _lasting(device, 0.010), rounds=20, steps=10)


def at_500_ms(device: str, folder: Path) -> Result:
    case = replace(_small(device), accumulation=20)
    accumulation = max(1, round(20 * 0.5 / _plain_seconds(case)))
    return _cost(device, replace(case, accumulation=accumulation), rounds=8, steps=1)


def _small(device: str) -> Case:
    case = short_steps.resnet18(device)
    return replace(case, widths=case.widths[:1] * 4, plain_reduces=False)


def _lasting(device: str, seconds: float) -> Case:
    case = _small(device)
    blocks = round(len(case.widths) * seconds / _plain_seconds(case))
    return replace(case, widths=case.widths[:1] * max(1, blocks))


def _plain_seconds(case: Case) -> float:
    with short_steps.both_ways(case) as ways:
        return min(plain for plain, _ in short_steps.timed_rounds(*ways, rounds=2, steps=2))


def _cost(device: str, case: Case, rounds: int, steps: int) -> Result:
    with short_steps.both_ways(case) as ways:
        times = short_steps.timed_rounds(*ways, *((rounds, steps) if device == "cuda" else (2, 1)))
    seconds, ratio = median(plain for plain, _ in times), median(ours / plain for plain, ours in times)
    return Result.against_target(
        device,
        ratio < 1.03,
        f"{ratio:.3f} times plain DeepSpeed's {1000 * seconds:.1f} ms a step (target 1.03)",
        plain_seconds=seconds,
        ratios=[round(ours / plain, 3) for plain, ours in times],
    )

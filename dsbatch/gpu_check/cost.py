"""The monitor's cost, against plain DeepSpeed taking steps in turn in the same process."""

from dataclasses import replace
from statistics import median

from dsbatch.gpu_check.in_turn import seconds_in_turn
from dsbatch.gpu_check.paired_steps import StepCase, both_ways, plain_steps, resnet18_case
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup

_TARGET = 1.03


def on_resnet18(setup: CheckSetup) -> CheckResult:
    return _cost(setup, resnet18_case(is_small=setup.is_small), rounds=20, steps=10)


def at_10_ms(setup: CheckSetup) -> CheckResult:
    case = _four_blocks(setup)
    blocks = 1 if setup.is_small else _scaled_to(0.010, len(case.widths), case)
    return _cost(setup, replace(case, widths=case.widths[:1] * blocks), rounds=20, steps=10)


def at_500_ms(setup: CheckSetup) -> CheckResult:
    case = replace(_four_blocks(setup), accumulation=20)
    accumulation = 2 if setup.is_small else _scaled_to(0.5, case.accumulation, case)
    return _cost(setup, replace(case, accumulation=accumulation), rounds=8, steps=1)


def _four_blocks(setup: CheckSetup) -> StepCase:
    """Neither side reduces gradients, so that the difference is the monitor's own cost."""
    case = resnet18_case(is_small=setup.is_small)
    return replace(case, widths=case.widths[:1] * 4, plain_reduces=False)


def _scaled_to(seconds: float, count: int, case: StepCase) -> int:
    """The number of blocks or micro-batches for a step of `seconds`, where `case` has `count` of them."""
    plain_seconds = min(seconds_in_turn({"plain": plain_steps(case)}, rounds=4, steps=2)["plain"])
    return max(1, round(count * seconds / plain_seconds))


def _cost(setup: CheckSetup, case: StepCase, rounds: int, steps: int) -> CheckResult:
    if setup.is_small:
        rounds = 2
        steps = 1
    with both_ways(case, settling_steps=1 if setup.is_small else 6) as (plain_step, monitored_step):
        times = seconds_in_turn({"plain": plain_step, "attach": monitored_step}, rounds, steps)
    plain_seconds = median(times["plain"])
    ratios = [monitored / plain for plain, monitored in zip(times["plain"], times["attach"], strict=True)]
    return CheckResult.against_target(
        setup,
        median(ratios) < _TARGET,
        f"{median(ratios):.3f} times plain DeepSpeed's {1000 * plain_seconds:.1f} ms a step",
        str(_TARGET),
        plain_seconds=plain_seconds,
        ratios=[round(ratio, 3) for ratio in ratios],
    )

"""The list of checks. To add one, write a function from `CheckSetup` to a `CheckResult`, and name it here."""

import time
from dataclasses import replace
from importlib import import_module
from typing import NamedTuple

from dsbatch.errors import UnreadableError
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup


class Check(NamedTuple):
    name: str
    function: str
    """As `module.function` in this package."""
    ranks: int
    """Checks with the same number share a launch. One with 0 runs in the parent process."""
    packages: tuple[str, ...] = ()
    """The packages of the `hf` extra without which the check is skipped."""


CHECKS = (
    Check("ResNet18 on two stages", "main_job.resnet18", 2),
    Check("VGG11 on two stages", "main_job.vgg11", 2),
    Check("OOM recovery", "memory.recovery", 2),
    Check("the meter", "memory.meter_reading", 1),
    Check("an evaluation between steps", "memory.evaluation", 1),
    Check("the allocator's limit", "memory.allocator_limit", 1),
    Check("another process", "memory.other_process", 1),
    Check("cost on ResNet18", "cost.on_resnet18", 1),
    Check("cost at 10 ms a step", "cost.at_10_ms", 1),
    Check("cost at 500 ms a step", "cost.at_500_ms", 1),
    Check("losses with CUDA graphs", "graphs.same_losses", 1),
    Check("speed with CUDA graphs", "graphs.main_job", 1),
    Check("a 1B Llama on uneven text", "text.llama", 1, ("transformers",)),
    Check("Megatron's trainer", "megatron.pretrain", 0),
    Check("verify", "commands.verify", 0),
    Check("plan --confirm", "commands.plan", 0),
    Check("memory estimates", "estimates.hugging_face", 0, ("transformers", "accelerate", "peft")),
)


def checks_named(text: str) -> list[Check]:
    checks = [check for check in CHECKS if text.lower() in check.name.lower()]
    if not checks:
        names = "; ".join(check.name for check in CHECKS)
        raise UnreadableError(f"--only {text} is part of no check's name. The checks are: {names}.")
    return checks


def call_check(function: str, setup: CheckSetup) -> CheckResult:
    started_at = time.monotonic()
    module, name = function.split(".")
    result: CheckResult = getattr(import_module(f"dsbatch.gpu_check.{module}"), name)(setup)
    return replace(result, seconds=time.monotonic() - started_at)

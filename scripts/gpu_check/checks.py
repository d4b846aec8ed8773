"""The list of checks. To add one, write a function that returns a `Result`, and name it here."""

from typing import NamedTuple


class Check(NamedTuple):
    name: str
    function: str
    """As `module.function` in this package."""
    ranks: int
    """Checks with the same number share a launch. One with 0 runs in the parent process."""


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
    Check("a 1B Llama on uneven text", "text.llama", 1),
    Check("verify", "commands.verify", 0),
    Check("plan --confirm", "commands.plan", 0),
    Check("memory estimates", "estimates.hugging_face", 0),
)

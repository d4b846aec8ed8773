"""The batch sizes, as a DeepSpeed config states them."""

from contextlib import suppress
from typing import Any

from dsbatch.batch import SizeError, Sizes, divisors, solve
from dsbatch.job_files.layout import Layout, count
from dsbatch.job_files.syntax.document import lookup
from dsbatch.job_files.syntax.values import is_learning_rate

GLOBAL_KEY = "train_batch_size"
MICRO_KEY = "train_micro_batch_size_per_gpu"
ACCUMULATION_KEY = "gradient_accumulation_steps"
SIZE_NAMES = {GLOBAL_KEY: "global_batch", MICRO_KEY: "micro_batch", ACCUMULATION_KEY: "accumulation"}


def stated_sizes(config: dict[str, Any]) -> dict[str, int]:
    """The sizes that the config gives as numbers, keyed by the argument names of `solve`."""
    return {name: size for key, name in SIZE_NAMES.items() if (size := count(config.get(key)))}


def size_keys(sizes: Sizes) -> dict[str, int]:
    return {key: getattr(sizes, name) for key, name in SIZE_NAMES.items()}


def first_size_key(config: dict[str, Any]) -> tuple[str, ...]:
    """The path of the config's first batch key, where findings about all three sizes are reported."""
    return tuple(key for key in SIZE_NAMES if key in config)[:1]


def check_has_a_size(config: dict[str, Any]) -> None:
    if config.get(GLOBAL_KEY) is None and config.get(MICRO_KEY) is None:
        raise SizeError(f"The file has neither {GLOBAL_KEY} nor {MICRO_KEY}.", "DeepSpeed needs one: add it.")


def launched_sizes(config: dict[str, Any], layout: Layout) -> Sizes:
    """The sizes that DeepSpeed would run this config with."""
    check_has_a_size(config)
    return solve(**layout.resolved(config), **stated_sizes(config))


def is_left_to_auto(config: dict[str, Any], known: dict[str, int]) -> bool:
    """True if the `known` sizes do not determine the rest, so that whoever fills in "auto" decides them."""
    return len(known) < 2 and any(config.get(key) == "auto" for key in SIZE_NAMES)


def stage_choices(config: dict[str, Any], gpus: int) -> dict[int, Sizes]:
    """The numbers of stages that the config's sizes work with, and the sizes at each."""
    choices = {}
    for stages in divisors(gpus):
        with suppress(SizeError):
            choices[stages] = launched_sizes(config, Layout(gpus, pp=stages))
    return choices


def learning_rate_of(config: dict[str, Any]) -> float | None:
    """The learning rate, which a change of the global batch affects."""
    rates = (
        lookup(config, "optimizer", "params", "lr"),
        lookup(config, "scheduler", "params", "warmup_max_lr"),
    )
    return next(filter(is_learning_rate, rates), None)

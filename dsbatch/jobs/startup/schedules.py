"""The counts in the learning-rate schedule and in `data_efficiency`."""

from collections.abc import Iterator

from dsbatch.jobs.config_offers import deleting, setting
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.startup.launch import Launch, finding
from dsbatch.units import counted

_SAMPLING = ("data_efficiency", "data_sampling")
_RANDOM_LTD = ("data_efficiency", "data_routing", "random_ltd")


def warmup_findings(launch: Launch) -> Iterator[Finding]:
    path = ("scheduler", "params", "warmup_num_steps")
    is_warmup = launch.value("scheduler", "type") in ("WarmupLR", "WarmupDecayLR", "WarmupCosineLR")
    if is_warmup and launch.number(*path) == 0:
        cause = "warmup_num_steps is 0, which stops the job unless the script passes its own scheduler."
        yield finding("warning", path, cause, setting(path, 1))


def sampling_findings(launch: Launch) -> Iterator[Finding]:
    """DeepSpeed reads these two sections even if `data_efficiency` itself is not enabled."""
    for name, key in (("dynamic_batching", "max_tokens"), ("curriculum_learning", "curriculum_metrics")):
        section = launch.value(*_SAMPLING, name)
        if isinstance(section, dict) and section.get("enabled") is True and key not in section:
            cause, fix = f"{name} is enabled, and has no {key}.", f"Add {key}, or delete the section."
            yield Finding("error", (*_SAMPLING, name), cause, fix, offers=deleting((*_SAMPLING, name)))


def random_ltd_findings(launch: Launch) -> Iterator[Finding]:
    path = (*_RANDOM_LTD, "random_ltd_layer_num")
    number, layers = launch.number(*path), launch.value(*_RANDOM_LTD, "random_ltd_layer_id")
    is_enabled = launch.value(*_RANDOM_LTD, "enabled") is True
    if is_enabled and number and isinstance(layers, list) and number > len(layers):
        cause = (
            f"random_ltd_layer_num is {number}, and random_ltd_layer_id lists {counted(len(layers), 'layer')}"
            ", so the job stops when the script converts the model."
        )
        yield finding("warning", path, cause, setting(path, len(layers)))


RULES = (warmup_findings, sampling_findings, random_ltd_findings)

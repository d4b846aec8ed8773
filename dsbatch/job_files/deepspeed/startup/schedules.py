"""The counts in the learning-rate schedule and in `data_efficiency`."""

from collections.abc import Iterator

from dsbatch.job_files.deepspeed.startup.launch import Launch, finding
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.offers import deleting, setting
from dsbatch.units import counted

_SAMPLING = ("data_efficiency", "data_sampling")
_STEP_COUNTS = {
    "WarmupLR": "warmup_num_steps",
    "WarmupDecayLR": "warmup_num_steps",
    "WarmupCosineLR": "warmup_num_steps",
    "OneCycle": "cycle_first_step_size",
    "LRRangeTest": "lr_range_test_step_size",
}
"""For each of DeepSpeed's schedulers, the number of steps that must be positive."""
_RANDOM_LTD = ("data_efficiency", "data_routing", "random_ltd")


def scheduler_findings(launch: Launch) -> Iterator[Finding]:
    key = _STEP_COUNTS.get(str(launch.value("scheduler", "type")))
    if key and (steps := launch.number(*(path := ("scheduler", "params", key)))) is not None and steps < 1:
        cause = f"{key} is {steps}, which stops the job unless the script passes its own scheduler."
        yield finding("warning", path, cause, setting(path, 1))


def sampling_findings(launch: Launch) -> Iterator[Finding]:
    """DeepSpeed reads these two sections even if `data_efficiency` itself is not enabled."""
    for name, key in (("dynamic_batching", "max_tokens"), ("curriculum_learning", "curriculum_metrics")):
        section = launch.value(*_SAMPLING, name)
        if isinstance(section, dict) and section.get("enabled") is True and key not in section:
            cause, fix = f"{name} is enabled, and has no {key}.", f"Add {key}, or delete the section."
            yield Finding("error", (*_SAMPLING, name), cause, fix, offers=deleting((*_SAMPLING, name)))


def curriculum_findings(launch: Launch) -> Iterator[Finding]:
    section = (*_SAMPLING, "curriculum_learning")
    metrics = launch.value(*section, "curriculum_metrics")
    if launch.value(*section, "enabled") is not True or not isinstance(metrics, dict):
        return
    for name in metrics:
        path = (*section, "curriculum_metrics", name, "schedule_config")
        levels, steps = launch.value(*path, "difficulty"), launch.value(*path, "max_step")
        is_discrete = launch.value(*path[:-1], "schedule_type") == "fixed_discrete"
        has_lists = isinstance(levels, list) and isinstance(steps, list)
        if is_discrete and has_lists and (not steps or len(levels) != len(steps) + 1):
            cause = (
                f"This schedule has {counted(len(levels), 'difficulty level')} and "
                f"{counted(len(steps), 'max_step value')}, which DeepSpeed's data sampler refuses."
            )
            fix = "Give two or more levels, and a max_step for each but the last."
            yield Finding("warning", path, cause, fix)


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


RULES = (scheduler_findings, sampling_findings, curriculum_findings, random_ltd_findings)

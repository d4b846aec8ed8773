"""Elasticity and MiCS, which only the older releases have. With the newest, their keys are errors anyway."""

from collections.abc import Iterator

from dsbatch.job_files.deepspeed.startup.launch import NEWEST, ZERO, Launch, divisor_findings, finding
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.sizes import SIZE_NAMES


def is_elastic(launch: Launch) -> bool:
    """True if DeepSpeed computes the three batch sizes from the `elasticity` section."""
    return launch.release < NEWEST and launch.value("elasticity", "enabled") is True


def elasticity_findings(launch: Launch) -> Iterator[Finding]:
    if not is_elastic(launch):
        return
    keys = [key for key in SIZE_NAMES if key in launch.config]
    if keys and not launch.value("elasticity", "ignore_non_elastic_batch_info"):
        cause = f"Elasticity chooses the batch sizes, and refuses a config that has {' or '.join(keys)}."
        yield finding("error", (keys[0],), cause, (tuple((key, False) for key in keys),))
    else:
        cause = "Elasticity chooses the batch sizes and the valid world sizes, which dsbatch does not check."
        yield Finding("warning", ("elasticity",), cause, "Add --deep to have DeepSpeed check them.")


def mics_findings(launch: Launch) -> Iterator[Finding]:
    if launch.release < NEWEST and launch.stage == 3:
        yield from divisor_findings(launch, (ZERO, "mics_shard_size"))


RULES = (elasticity_findings, mics_findings)

"""What the start-up rules know of a job: its config, its layout and the release of DeepSpeed."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Any

from dsbatch.batch import divisors
from dsbatch.job_files.findings import Finding, Level, Offer
from dsbatch.job_files.layout import AUTOTP_KEY
from dsbatch.job_files.offers import gpu_counts, nearest_first, setting
from dsbatch.job_files.syntax.document import KeyPath, lookup
from dsbatch.units import counted

ZERO = "zero_optimization"
STAGE_KEY = (ZERO, "stage")
Release = tuple[int, ...]
OLDEST: Release = (0, 19, 3)
NEWEST: Release = (0, 20, 3)
"""The rules were derived from these two releases. Where they differ, a release between them gets warnings."""


def release_of(version: str) -> Release:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


@cache
def installed_release() -> Release:
    try:
        return release_of(metadata.version("deepspeed"))
    except metadata.PackageNotFoundError:
        return NEWEST


@dataclass(frozen=True)
class Launch:
    config: dict[str, Any]
    gpus: int | None
    splits: dict[str, int]
    """The pipeline, tensor and context-parallel sizes."""
    release: Release = field(default_factory=installed_release)

    def value(self, *path: str, default: Any = None) -> Any:
        """The value at `path`. DeepSpeed takes the default for "auto" in its typed sections."""
        value = lookup(self.config, *path, default=default)
        return default if value == "auto" else value

    def number(self, *path: str) -> int | None:
        """The whole number at `path`, which may be written as 5e8. None for anything else."""
        value = self.value(*path)
        return int(value) if type(value) is int or (type(value) is float and value.is_integer()) else None

    @property
    def stage(self) -> int | None:
        """The ZeRO stage, or None if it is left to "auto" or is not valid."""
        if lookup(self.config, *STAGE_KEY) is None:
            return int(self.config.get(ZERO) is True)
        return self.number(*STAGE_KEY)

    @property
    def autotp(self) -> int:
        return max(1, self.number(*AUTOTP_KEY) or 1)

    def offload_device(self, section: str) -> str | None:
        """The device of `offload_optimizer` or `offload_param`, or None if nothing is offloaded."""
        old_key = "cpu_offload" if section == "offload_optimizer" else "cpu_offload_param"
        device = self.value(ZERO, section, "device", default=self.value(ZERO, old_key) and "cpu")
        return device if device in ("cpu", "nvme") else None

    @property
    def level_in_newest(self) -> Level:
        """The level of a rule that the oldest supported release does not have."""
        return "error" if self.release >= NEWEST else "warning"


def finding(level: Level, path: KeyPath, cause: str, *offers: tuple[Offer, ...]) -> Finding:
    """A finding whose fix is worded later, from those of its offers that work."""
    return Finding(level, path, cause, "", offers=tuple(offer for group in offers for offer in group))


def divisor_findings(launch: Launch, path: KeyPath) -> Iterator[Finding]:
    """The error if the group size at `path` does not divide the world size."""
    size = launch.number(*path) or 1
    if launch.gpus and size > 1 and launch.gpus % size:
        cause = f"{path[-1]} {size} does not divide {counted(launch.gpus, 'GPU')}."
        sizes = setting(path, *nearest_first(divisors(launch.gpus), size))
        yield finding("error", path, cause, sizes, gpu_counts(launch.gpus, size))

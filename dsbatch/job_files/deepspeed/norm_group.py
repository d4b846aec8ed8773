"""Keeping what a job's BatchNorm learns when a command writes the job with another micro-batch."""

import re
from dataclasses import dataclass
from typing import Any

from dsbatch.job_files.sizes import stated_sizes
from dsbatch.job_files.syntax.document import lookup

GROUP_KEY = ("dsbatch", "batch_norm_group")
_WITH_BATCH_NORM = re.compile(
    r"(wide_)?resne|densenet|efficientnet|googlenet|inception"
    r"|maxvit|mnasnet|mobilenet|regnet|shufflenet|vgg.*_bn"
)
"""Of torchvision's models."""


@dataclass(frozen=True)
class ImpliedGroup:
    """A job that names no group takes BatchNorm's statistics over its own micro-batch."""

    size: int
    is_certain: bool
    """False if the model is not known to have BatchNorm."""

    @classmethod
    def of(
        cls, config: dict[str, Any], micro_batch: int | None = None, has_batch_norm: bool | None = None
    ) -> "ImpliedGroup | None":
        """`micro_batch` is the job's, if its file does not state it. A profile knows `has_batch_norm`."""
        section = config.get("dsbatch")
        if not isinstance(section, dict) or not isinstance(model := section.get("model"), str):
            return None
        if has_batch_norm is None and ":" not in model:
            has_batch_norm = bool(_WITH_BATCH_NORM.match(model))
        size = stated_sizes(config).get("micro_batch", micro_batch) or 1
        can_group = not section.get("length") and not section.get("collate")
        if lookup(config, *GROUP_KEY) is not None or has_batch_norm is False or size == 1 or not can_group:
            return None
        size = min(size, lookup(section, "monitor", "max_micro_batch", default=size))
        return cls(size, bool(has_batch_norm)) if size > 1 else None

    def values_at(self, micro_batch: int) -> dict[tuple[str, ...], int]:
        """The key to write with that micro-batch, if it is another that can keep the groups."""
        is_kept = micro_batch != self.size and micro_batch % self.size == 0
        return {GROUP_KEY: self.size} if is_kept else {}

    def change_at(self, micro_batch: int) -> str | None:
        """A sentence on what that micro-batch changes, if it cannot keep the groups."""
        if micro_batch % self.size == 0:
            return None
        subject = "BatchNorm" if self.is_certain else "Any BatchNorm in the model"
        return (
            f"{subject} takes its statistics over {self.size} samples, which micro-batch {micro_batch} "
            "cannot keep, so the job would learn something else."
        )

    def refusal_at(self, micro_batch: int) -> str | None:
        """For a micro-batch that the user has not named."""
        change = self.change_at(micro_batch) if self.is_certain else None
        return change and f"{change} To accept that, name the micro-batch, or set dsbatch.batch_norm_group."

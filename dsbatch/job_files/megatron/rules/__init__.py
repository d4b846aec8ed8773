"""The constraints of Megatron and its forks on sizes. A rule with an unknown input is skipped.

A rule's `fix` is general advice, and its `offers` are only proposals: `offers.py` keeps those that work.
"""

from collections.abc import Iterable
from contextlib import suppress

from dsbatch.batch import SizeError
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.megatron.arguments import Arguments
from dsbatch.job_files.megatron.forks.base import Rule
from dsbatch.job_files.megatron.rules import (
    batches,
    experts,
    layers,
    model_sizes,
    pipeline,
    ranks,
    recomputation,
)
from dsbatch.job_files.megatron.rules.batches import sizes_of
from dsbatch.job_files.syntax.values import UnknownError

__all__ = ["LAYOUT_RULES", "MODEL_RULES", "applied", "layout_errors", "sizes_of"]

LAYOUT_RULES: tuple[Rule, ...] = (
    *(*ranks.LAYOUT_RULES, *batches.LAYOUT_RULES, *layers.LAYOUT_RULES),
    *(*pipeline.LAYOUT_RULES, *recomputation.LAYOUT_RULES, *experts.LAYOUT_RULES),
)
"""The rules that depend on the world size, a parallel size or a batch size."""
MODEL_RULES: tuple[Rule, ...] = (
    *(model_sizes.impossible_sizes, *layers.MODEL_RULES, *pipeline.MODEL_RULES),
    *(*recomputation.MODEL_RULES, *experts.MODEL_RULES),
)
"""The rules that a job meets or breaks on any layout."""


def applied(rules: Iterable[Rule], arguments: Arguments) -> list[Finding]:
    findings: list[Finding] = []
    for rule in rules:
        with suppress(
            UnknownError, SizeError
        ):  # The rules on the world size and the batch report a SizeError.
            findings.extend(rule(arguments))
    return findings


def layout_errors(arguments: Arguments) -> list[Finding]:
    """The errors that keep these sizes from running on these GPUs."""
    findings = applied((*LAYOUT_RULES, *arguments.fork.rules), arguments)
    return [finding for finding in findings if finding.level == "error"]

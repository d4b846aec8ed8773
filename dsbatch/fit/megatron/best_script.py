"""A Megatron script at one of a plan's layouts, and the layouts at which `check` would fail it."""

from collections.abc import Sequence
from dataclasses import replace

from dsbatch.errors import DsbatchError
from dsbatch.fit.megatron.layouts import by_preference, flags_of, sizes_in, split_of
from dsbatch.job_files.findings import GPUS, Finding
from dsbatch.job_files.job_file import ResizeRequest, check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.arguments import GLOBAL, MICRO
from dsbatch.job_files.megatron.rules import layout_errors
from dsbatch.job_files.megatron.script import Script
from dsbatch.job_files.megatron.script_file import (
    MegatronFile,
    check_world_size,
    global_batch_warnings,
    known_sizes,
)
from dsbatch.job_files.sizes import SIZE_NAMES
from dsbatch.records.candidates import Candidate

_MAX_EDITS = 32
"""Each edit reads the script again several times."""
_BATCH_NAMES = {MICRO, GLOBAL, *SIZE_NAMES}


def script_at(script: Script, gpus: int, candidate: Candidate) -> tuple[Script, list[str]]:
    """The edited script, and warnings for the user. Raises `DsbatchError` if it cannot be edited."""
    sizes = sizes_in(candidate)
    changes = split_of(candidate, script.arguments)
    edited, warnings = MegatronFile(script, is_new_run=True).edited(
        ResizeRequest(Layout(gpus)), sizes, changes
    )
    check_world_size(edited.source, gpus, sizes, script.arguments)
    return edited.source, warnings + global_batch_warnings(script.arguments, sizes)


def without_failing(script: Script, gpus: int, candidates: Sequence[Candidate]) -> list[Candidate]:
    """The candidates, with `excluded` set on those that fit, from the most preferred down to one that passes.

    The search applies only the rules on sizes, and applies them to flags that `--set` may have changed.
    """
    by_split: dict[tuple[int | None, ...], list[Finding]] = {}
    reasons = {}
    before = known_sizes(script.arguments)
    for each in by_preference([each for each in candidates if each.is_within_budget]):
        if script.negatives and (change := script.negatives.change(before, sizes_in(each))):
            reasons[id(each)] = change
            continue
        errors = layout_errors(script.arguments.changed({**flags_of(each, script.arguments), GPUS: gpus}))
        if not errors:
            split = each.tensor_parallel, each.stages, each.context_parallel, each.global_batch
            if split not in by_split and len(by_split) == _MAX_EDITS:
                reasons[id(each)] = f"The layouts after the first {_MAX_EDITS} that fail were not checked."
                continue
            errors = by_split[split] = by_split.get(split) or _errors_once_edited(script, gpus, each)
        if not errors:
            break
        reasons[id(each)] = f"The script would fail `dsbatch check`. {errors[0].message}"
    return [replace(each, excluded=reasons[id(each)]) if id(each) in reasons else each for each in candidates]


def _errors_once_edited(script: Script, gpus: int, candidate: Candidate) -> list[Finding]:
    try:
        edited, _ = script_at(script, gpus, candidate)
        return [error for error, _ in check(MegatronFile(edited), Layout(gpus)).errors]
    except DsbatchError:
        # The user can still make the edit by hand, and would then replace the batch sizes too.
        layout = Layout(
            gpus, tp=candidate.tensor_parallel, pp=candidate.stages, cp=candidate.context_parallel
        )
        errors = check(MegatronFile(script), layout).errors
        return [error for error, _ in errors if not _BATCH_NAMES & {*error.path}]

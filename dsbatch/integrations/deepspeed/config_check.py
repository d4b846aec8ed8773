"""Checking a config with the installed DeepSpeed's own parser, without a process group."""

import copy
import io
from contextlib import redirect_stdout
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from dsbatch.batch import SizeError, Sizes, data_parallel, solve
from dsbatch.errors import DsbatchError, one_line
from dsbatch.job_files.deepspeed.checking import Verdict
from dsbatch.job_files.deepspeed.trainer import auto_paths
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.sizes import SIZE_NAMES, size_keys, stated_sizes
from dsbatch.job_files.syntax.document import lookup


def checked_by_deepspeed(verdict: Verdict) -> Verdict:
    try:
        ranks = _ranks(verdict)
    except SizeError:
        return verdict  # The GPU count does not divide into this layout, which is already a finding.
    with redirect_stdout(io.StringIO()):  # Its logger binds to stdout as it is imported.
        try:
            import deepspeed
            from deepspeed.runtime import config as their
        except Exception as error:
            raise DsbatchError(
                f"--deep cannot import DeepSpeed ({one_line(error)}). Leave it out."
            ) from error
        name = f"DeepSpeed {deepspeed.__version__}"
        try:
            # Otherwise DeepSpeed assumes world size 1.
            with patch.object(their.dist, "get_rank", return_value=0):
                grid = SimpleNamespace(get_data_parallel_world_size=lambda: ranks)
                read = their.DeepSpeedConfig(_filled(verdict, ranks), grid)
        except Exception as error:
            cause = f"{name} refuses the file ({one_line(error)})."
            finding = Finding("error", _culprit(verdict, str(error)), cause, "Fix the setting that it names.")
        else:
            sizes = Sizes(read.train_micro_batch_size_per_gpu, read.gradient_accumulation_steps, ranks)
            finding = Finding(
                "note", (), f"{name} accepts the file{f', with {sizes}' * bool(verdict.sizes)}.", ""
            )
    return replace(verdict, findings=[*verdict.findings, finding])


def _ranks(verdict: Verdict) -> int:
    config = verdict.document.data
    if verdict.layout.gpus:
        return data_parallel(**verdict.layout.resolved(config))
    stated = stated_sizes(config)
    return max(
        1, stated.get("global_batch", 1) // stated.get("micro_batch", 1) // stated.get("accumulation", 1)
    )


def _filled(verdict: Verdict, ranks: int) -> dict[str, Any]:
    """The config as the Trainer would fill it in: with sizes for "auto", and other "auto" keys removed."""
    config = copy.deepcopy(verdict.document.data)
    if any(config.get(key) == "auto" for key in SIZE_NAMES):
        sizes = verdict.sizes or solve(ranks, **(stated_sizes(config) or {"micro_batch": 1}))
        config |= {key: size for key, size in size_keys(sizes).items() if config.get(key, "auto") == "auto"}
    for path in auto_paths(config):
        if isinstance(section := lookup(config, *path[:-1]), dict):
            del section[path[-1]]
    return config


def _culprit(verdict: Verdict, message: str) -> tuple[str, ...]:
    """The key with the longest name that the message mentions."""
    named = (
        path for path in verdict.document.spans if len(path[-1]) > 3 and path[-1].lower() in message.lower()
    )
    return max(named, key=lambda path: len(path[-1]), default=())

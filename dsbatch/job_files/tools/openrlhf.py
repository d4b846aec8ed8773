"""OpenRLHF, which takes a global batch and a micro-batch, and builds its own DeepSpeed config."""

import re
from collections.abc import Mapping
from typing import ClassVar

from dsbatch.batch import Sizes
from dsbatch.job_files.findings import Setting
from dsbatch.job_files.tools.base import Tool
from dsbatch.job_files.tools.options import Options

_DOTTED = {"micro_batch": "train.micro_batch_size", "global_batch": "train.batch_size"}
_FLAT = {"micro_batch": "micro_train_batch_size", "global_batch": "train_batch_size"}
"""The names before OpenRLHF grouped its flags."""


class OpenRlhf(Tool):
    name = "OpenRLHF"
    program = r"(^|/)openrlhf[./]cli[./]train_\w+(\.py)? "
    batch_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        name: (_DOTTED[name], _FLAT[name]) for name in _FLAT
    }
    split_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tp": ("ds.tensor_parallel_size", "ds_tensor_parallel_size"),
        "cp": ("ds.ring_attn_size", "ring_attn_size"),
    }
    has_settings_file = False

    def refusal(self, options: Options) -> str | None:
        if re.search(r"_ray\b", options.program):
            return "runs OpenRLHF on Ray, whose groups of workers dsbatch does not count. Edit it by hand."
        return super().refusal(options)

    def stated(self, options: Options) -> dict[str, int]:
        defaults = {"micro_batch": 1 if "train_rm" in options.program else 8, "global_batch": 128}
        return {
            name: options.size(options.first(*keys), defaults[name]) for name, keys in self.batch_keys.items()
        }

    def batch_changes(self, options: Options, sizes: Sizes) -> dict[str, Setting]:
        changes = super().batch_changes(options, sizes)
        if any(isinstance(value, dict) for value in options.data.values()):
            return changes
        flat = {_DOTTED[name]: key for name, key in _FLAT.items()}
        return {flat.get(key, key): size for key, size in changes.items()}

"""Choosing an optimizer that this machine can run. DeepSpeed compiles its own at their first use."""

import io
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import cache
from typing import Any

from deepspeed.accelerator import get_accelerator

from dsbatch.errors import DsbatchError, one_line
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.job_files.deepspeed.rules import TORCH_ADAM_OPTIONS
from dsbatch.job_files.syntax.document import lookup

_OF_EITHER_ADAM = {"lr", "betas", "eps", "weight_decay", "adam_w_mode"}
# By optimizer: the op builder that it needs on the device, and the one that it needs when offloaded.
_BUILDERS = {
    "adam": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "adamw": ("FusedAdamBuilder", "CPUAdamBuilder"),
    "lamb": ("FusedLambBuilder", "FusedLambBuilder"),
    "lion": ("FusedLionBuilder", "CPULionBuilder"),
    "adagrad": (None, "CPUAdagradBuilder"),
}


def usable_optimizer(
    config: dict[str, Any], device: str, failure_of: Callable[[str], str | None]
) -> dict[str, Any]:
    """The config's `optimizer` section, with PyTorch's Adam where DeepSpeed's would fail or is not wanted.

    `failure_of` says why the operator of a builder cannot be loaded, or gives None if it can.
    """
    section: dict[str, Any] = {"params": {}} | config["optimizer"]
    kind, params = section["type"].lower(), section["params"]
    is_adam = kind in ("adam", "adamw")
    if is_adam and params.get("torch_adam"):
        return section
    is_portable = is_adam and params.keys() <= _OF_EITHER_ADAM | TORCH_ADAM_OPTIONS
    # CPU ranks do not compile Adam, which would take a minute.
    if not (is_portable and (device == "cpu" or params.keys() & TORCH_ADAM_OPTIONS)):
        builder = _BUILDERS.get(kind, (None, None))[_is_offloaded(config)]
        if not (failure := builder and failure_of(builder)):
            return section
        if not is_portable:
            fix = (
                "Run it on a GPU"
                if device == "cpu"
                else "Install the CUDA toolkit that PyTorch was built with"
            )
            raise DsbatchError(
                f"DeepSpeed cannot build its {section['type']} optimizer ({failure}). {fix}, "
                'or use one of PyTorch\'s optimizers, such as AdamW with "torch_adam": true.'
            )
    defaults = {"weight_decay": 0.0}  # As in DeepSpeed's Adam.
    if not params.get("foreach"):
        defaults["fused"] = True  # One pass over the weights, in place of seven.
    return section | {"params": defaults | params | {"torch_adam": True}}


@cache
def build_failure(builder: str) -> str | None:
    """Why the builder's op cannot be loaded, or None if it can. Call it on all ranks.

    All ranks get the same answer, even if only one node lacks the compiler.
    """
    failure = None
    with world().together(may_be_slow=True), redirect_stdout(io.StringIO()):
        try:
            get_accelerator().create_op_builder(builder).load()
        except Exception as error:  # No nvcc, another CUDA version, no ninja, or the compiler's own error.
            failure = one_line(error)
    return world().first_of_any(failure)


def _is_offloaded(config: dict[str, Any]) -> bool:
    device = lookup(config, "zero_optimization", "offload_optimizer", "device", default="none")
    return device != "none" or lookup(config, "zero_optimization", "cpu_offload") is True

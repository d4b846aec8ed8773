"""Joining the other ranks and starting an engine, quietly and with no compiler."""

import copy
import io
import os
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime import lr_schedules
from torch import nn

from dsbatch.errors import DsbatchError, one_line
from dsbatch.jobs.document import lookup
from dsbatch.jobs.rules import zero_stage
from dsbatch.runtime.environment import local_rank, local_ranks


def join_ranks() -> None:
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks()))
    elif local_rank() >= accelerator.device_count():
        raise DsbatchError(
            f"{local_ranks()} ranks were started on a machine with {accelerator.device_count()} GPUs. "
            "Start fewer, or set DS_ACCELERATOR=cpu."
        )
    else:
        accelerator.set_device(local_rank())
    # Training does not use this operator, and compiling it takes a minute and a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()


def working_dtype(config: dict[str, Any]) -> torch.dtype:
    if lookup(config, "fp16", "enabled"):
        if not get_accelerator().is_fp16_supported():
            raise DsbatchError('This device cannot train in fp16. Use "bf16": {"enabled": true}, or a GPU.')
        return torch.float16
    is_bf16 = any(lookup(config, key, "enabled") for key in ("bf16", "bfloat16"))
    return torch.bfloat16 if is_bf16 else torch.float32


def needs_zero_for_fp16(config: dict[str, Any]) -> bool:
    """At ZeRO 0, DeepSpeed 0.20.3 divides fp16 gradients by a loss scale that it never applied.

    ZeRO 1 makes the same update, and scales rightly. It would change LAMB, which works per tensor.
    """
    is_lamb = config["optimizer"]["type"].lower() == "lamb"
    return bool(lookup(config, "fp16", "enabled")) and not zero_stage(config) and not is_lamb


def start_engine(build: Callable[[], nn.Module], config: dict[str, Any]) -> Any:
    with redirect_stdout(io.StringIO()):  # DeepSpeed prints its topology and seeds whatever the log level.
        model = build()
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            return deepspeed.initialize(
                model=model,
                model_parameters=trainable,
                config=_adapted(config),
                lr_scheduler=_torch_scheduler(config),
            )[0]
        except (
            AssertionError,
            AttributeError,
            KeyError,
            NotImplementedError,
            TypeError,
            ValueError,
        ) as error:
            raise DsbatchError(
                f"DeepSpeed refuses the job ({one_line(error)}). Mend that setting."
            ) from error


def _torch_scheduler(config: dict[str, Any]) -> Callable[[Any], Any] | None:
    """DeepSpeed would hand one of torch's schedulers its ZeRO or bf16 wrapper, which torch refuses."""
    name = lookup(config, "scheduler", "type", default="")
    if hasattr(lr_schedules, name) or not hasattr(torch.optim.lr_scheduler, name):
        return None
    return partial(
        getattr(torch.optim.lr_scheduler, name), **lookup(config, "scheduler", "params", default={})
    )


def _adapted(config: dict[str, Any]) -> dict[str, Any]:
    """The config with settings that give the same updates, where DeepSpeed's own way would fail."""
    config = copy.deepcopy(config)
    is_adam = config["optimizer"]["type"].lower() in ("adam", "adamw")
    params = config["optimizer"].setdefault("params", {})
    is_plain = params.keys() <= {"lr", "betas", "eps", "weight_decay", "adam_w_mode"}
    if is_adam and is_plain and get_accelerator().device_name() == "cpu":
        params |= {"torch_adam": True, "weight_decay": params.get("weight_decay", 0.0)}  # No compiler.
    if needs_zero_for_fp16(config):
        config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 50_000_000}
        config["zero_allow_untested_optimizer"] = True
    return config

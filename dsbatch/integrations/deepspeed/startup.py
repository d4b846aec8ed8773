"""Joining the process group and starting an engine, quietly and with no compiler."""

import copy
import gc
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
from deepspeed.runtime.zero.config import get_zero_config
from deepspeed.utils import groups
from torch import nn

from dsbatch.device.cluster import local_ranks
from dsbatch.errors import DsbatchError, one_line
from dsbatch.integrations.deepspeed.optimizers import build_failure, usable_optimizer
from dsbatch.job_files.deepspeed.rules import needs_zero_for_fp16, zero_stage
from dsbatch.job_files.sizes import MICRO_KEY
from dsbatch.job_files.syntax.document import lookup

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_REPORTING = (
    "tensorboard",
    "wandb",
    "csv_monitor",
    "comet",
    "flops_profiler",
    "steps_per_print",
    "wall_clock_breakdown",
)
_REFUSALS = (AssertionError, AttributeError, KeyError, NotImplementedError, TypeError, ValueError)


def join_ranks() -> None:
    accelerator = get_accelerator()
    if accelerator.device_name() == "cpu":
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, torch.get_num_threads() // local_ranks()))
    elif (index := int(os.environ["LOCAL_RANK"])) >= accelerator.device_count():
        raise DsbatchError(
            f"{local_ranks()} ranks were started on a machine with {accelerator.device_count()} GPUs. "
            "Start fewer (on one GPU, with --set dsbatch.stages=1), or set DS_ACCELERATOR=cpu."
        )
    else:
        accelerator.set_device(index)
    # Training does not use this operator, and compiling it takes a minute and a compiler.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed()
    gc.freeze()  # DeepSpeed collects garbage often, and each collection would scan all of its imports.


def check_precision(config: dict[str, Any]) -> None:
    if lookup(config, "fp16", "enabled") and not get_accelerator().is_fp16_supported():
        raise DsbatchError('This device cannot train in fp16. Use "bf16": {"enabled": true}, or a GPU.')


def start_engine(build: Callable[[], nn.Module], config: dict[str, Any], *, is_real: bool = True) -> Any:
    """Start an engine on `build()`. Unless `is_real`, it writes to none of DeepSpeed's monitors."""
    groups.mpu = None  # An earlier pipeline has left its grid here, which would break a plain engine.
    config = _adapted(config)
    if not is_real:
        config = {key: value for key, value in config.items() if key not in _REPORTING}
    with redirect_stdout(io.StringIO()):  # DeepSpeed prints its topology and seeds whatever the log level.
        model = build()
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        try:
            engine = deepspeed.initialize(
                model=model, model_parameters=trainable, config=config, lr_scheduler=_torch_scheduler(config)
            )[0]
        except _REFUSALS as error:
            raise DsbatchError(f"DeepSpeed refuses the job ({one_line(error)}). Fix that setting.") from error
    if engine.dp_world_size == 1 and not zero_stage(config):
        # At data-parallel size 1 there is nothing to reduce, but DeepSpeed would still copy all gradients out
        # and back.
        engine.enable_backward_allreduce = engine.pipeline_enable_backward_allreduce = False
    return engine


def stop_engine(engine: Any) -> None:
    """Free an engine's tensors."""
    tensors = [*engine.module.parameters(), *engine.module.buffers()]
    with redirect_stdout(io.StringIO()):
        engine.destroy()
    for tensor in tensors:
        tensor.grad, tensor.data = None, tensor.new_empty(0)
    # Hooks and caches inside DeepSpeed keep the objects themselves alive.
    for owner in (engine.basic_optimizer, engine.optimizer):
        vars(owner).clear()
    getattr(engine, "pipe_buffers", {}).clear()
    gc.collect()


def optimizer_maker(config: dict[str, Any]) -> Callable[[list[nn.Parameter]], Any]:
    """A function that makes DeepSpeed's optimizer for any parameters, in fp32 and without ZeRO."""
    bare = {"optimizer": config["optimizer"], MICRO_KEY: 1}
    return partial(start_engine(lambda: nn.Linear(1, 1), bare)._configure_basic_optimizer)


def bucket_bytes(config: dict[str, Any], precision: str) -> int:
    """The bytes of ZeRO's gradient buckets; 0 on a CPU, where only the pages that gradients touch count."""
    if get_accelerator().device_name() == "cpu":
        return 0
    zero = get_zero_config(_adapted(config))
    if not (zero.stage and zero.contiguous_gradients):
        return 0
    buffers = 2 if zero.overlap_comm and zero.stage < 3 else 1
    return int(buffers * zero.reduce_bucket_size * DTYPES[precision].itemsize)


def _torch_scheduler(config: dict[str, Any]) -> Callable[[Any], Any] | None:
    """A factory for the config's scheduler if that is one of torch's, and otherwise None.

    DeepSpeed itself would pass the scheduler its ZeRO or bf16 optimizer wrapper, which torch refuses.
    """
    name = lookup(config, "scheduler", "type", default="")
    if hasattr(lr_schedules, name) or not hasattr(torch.optim.lr_scheduler, name):
        return None
    return partial(
        getattr(torch.optim.lr_scheduler, name), **lookup(config, "scheduler", "params", default={})
    )


def _adapted(config: dict[str, Any]) -> dict[str, Any]:
    """The config with settings that would fail in DeepSpeed replaced by ones that give the same updates."""
    config = copy.deepcopy(config)
    config["optimizer"] = usable_optimizer(config, get_accelerator().device_name(), build_failure)
    if needs_zero_for_fp16(config):
        config["zero_optimization"] = {"stage": 1, "reduce_bucket_size": 50_000_000}
        config["zero_allow_untested_optimizer"] = True
    return config

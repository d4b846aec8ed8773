"""Refusing, before it trains, a Trainer in which dsbatch has not been tested."""

from typing import Any

import transformers

from dsbatch.errors import SettingError
from dsbatch.integrations.deepspeed.compat import check_fp16
from dsbatch.job_files.syntax.document import lookup

OLDEST = (4, 57)
_TESTED_OF_TRL = {"BaseTrainer", "_BaseTrainer", "SFTTrainer", "DPOTrainer", "RewardTrainer"}
_SEQUENCE_ARGUMENTS = "context_parallel_size", "sequence_parallel_degree", "sequence_parallel_size"
"""Of axolotl, ms-swift and forks of LLaMA-Factory."""


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise SettingError(f"attach_trainer takes a transformers.Trainer, not a {type(trainer).__name__}.")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
        raise SettingError(
            f"dsbatch has not been tested with transformers {transformers.__version__}, "
            f"so install {OLDEST[0]}.{OLDEST[1]} or later, or train without dsbatch."
        )
    if untested := _untested_feature(trainer):
        raise SettingError(f"dsbatch does not support {untested}, so train this job without dsbatch.")
    if not trainer.is_deepspeed_enabled:
        raise SettingError(
            "dsbatch monitors a Trainer only under DeepSpeed, so give the Trainer a config as its "
            '`deepspeed` argument, for example with "zero_optimization": {"stage": 0} in place of DDP.'
        )
    check_fp16(_config_of(trainer), is_asked_for=trainer.accelerator.mixed_precision == "fp16")


def _config_of(trainer: Any) -> dict[str, Any]:
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return plugin.deepspeed_config if plugin else {}


def _untested_feature(trainer: Any) -> str | None:
    for kind in type(trainer).__mro__:
        is_trls = kind.__module__.partition(".")[0] == "trl" and issubclass(kind, transformers.Trainer)
        if is_trls and kind.__name__ not in _TESTED_OF_TRL:
            return f"TRL's {kind.__name__}, as it is tested only with the SFT, DPO and reward trainers"
    arguments, accelerator = trainer.args, trainer.accelerator
    parallel = getattr(accelerator, "parallelism_config", None)
    config = _config_of(trainer)
    sequence = [getattr(parallel, name, 1) for name in ("sp_size", "cp_size")]
    sequence += [getattr(arguments, name, 1) for name in _SEQUENCE_ARGUMENTS]
    sequence += [config.get("sequence_parallel_size")]
    tensor = getattr(parallel, "tp_size", 1), getattr(trainer.model, "_tp_size", 1)
    tensor_in_config = lookup(config, "tensor_parallel", "autotp_size")
    features = {
        "FSDP": trainer.is_fsdp_enabled or arguments.fsdp,
        "sequence or context parallelism": any(map(_is_above_one, sequence)),
        "tensor parallelism in the Trainer": any(map(_is_above_one, (*tensor, tensor_in_config))),
        "ZenFlow": lookup(config, "zero_optimization", "zenflow") is not None,
        "torch_compile or DeepCompile in the Trainer": arguments.torch_compile
        or lookup(config, "compile", "deepcompile"),
        f"devices of type {arguments.device.type}": arguments.device.type not in ("cpu", "cuda"),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _is_above_one(size: Any) -> bool:
    return isinstance(size, int) and size > 1

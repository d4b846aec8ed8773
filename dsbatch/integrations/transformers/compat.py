"""Refusing, before it trains, a Trainer in which dsbatch has not been tested."""

from typing import Any

import transformers

from dsbatch.errors import SettingError
from dsbatch.integrations.transformers.known_code import trl_trainers
from dsbatch.job_files.syntax.document import lookup

OLDEST = (4, 57)
_SEQUENCE_ARGUMENTS = "context_parallel_size", "sequence_parallel_degree", "sequence_parallel_size"
"""Of axolotl, ms-swift and forks of LLaMA-Factory."""


def check_trainer(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise SettingError(f"attach_trainer takes a transformers.Trainer, not {_named(type(trainer))}.")
    if tuple(map(int, transformers.__version__.split(".")[:2])) < OLDEST:
        raise SettingError(
            f"dsbatch has not been tested with transformers {transformers.__version__}, "
            f"so install {OLDEST[0]}.{OLDEST[1]} or later, or train without dsbatch."
        )
    if untested := _untested_feature(trainer):
        raise SettingError(f"dsbatch does not support {untested}, so train this job without dsbatch.")
    if trainer.is_deepspeed_enabled:
        from dsbatch.integrations.deepspeed.compat import check_fp16

        check_fp16(_config_of(trainer), is_asked_for=trainer.accelerator.mixed_precision == "fp16")


def _named(kind: type) -> str:
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if packages & {"lightning", "pytorch_lightning"}:
        return f"Lightning's {kind.__name__}, which dsbatch does not monitor"
    return f"a {kind.__name__}"


def _config_of(trainer: Any) -> dict[str, Any]:
    plugin = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    return plugin.deepspeed_config if plugin else {}


def _untested_feature(trainer: Any) -> str | None:
    if name := next((name for name in trl_trainers(trainer) if name.startswith("Async")), None):
        return f"TRL's {name}, which trains while other threads use the weights"
    arguments, accelerator = trainer.args, trainer.accelerator
    parallel = getattr(accelerator, "parallelism_config", None)
    config = _config_of(trainer)
    sequence = [getattr(parallel, name, 1) for name in ("sp_size", "cp_size")]
    sequence += [getattr(arguments, name, 1) for name in _SEQUENCE_ARGUMENTS]
    sequence += [config.get("sequence_parallel_size")]
    tensor = getattr(parallel, "tp_size", 1), getattr(trainer.model, "_tp_size", 1)
    tensor_in_config = lookup(config, "tensor_parallel", "autotp_size")
    comm_hook = getattr(accelerator.ddp_handler, "comm_hook", None)
    features = {
        "FSDP": trainer.is_fsdp_enabled or arguments.fsdp,
        "sequence or context parallelism": any(map(_is_above_one, sequence)),
        "tensor parallelism in the Trainer": any(map(_is_above_one, (*tensor, tensor_in_config))),
        "a model that was sharded by its distributed_config": getattr(
            trainer, "is_distributed_loading_by_transformers", False
        ),
        "DataParallel, which the Trainer uses for several GPUs without a launcher such as torchrun": (
            arguments.n_gpu > 1
        ),
        "a model that a device_map spreads over several devices": trainer.is_model_parallel,
        "LOMO, which updates the weights during backward": "lomo" in str(arguments.optim).lower(),
        "DDP's communication hooks": comm_hook and comm_hook.value != "no",
        "ZenFlow": lookup(config, "zero_optimization", "zenflow") is not None,
        "torch_compile or DeepCompile in the Trainer": arguments.torch_compile
        or lookup(config, "compile", "deepcompile"),
        f"devices of type {arguments.device.type}": arguments.device.type not in ("cpu", "cuda"),
    }
    return next((name for name, is_used in features.items() if is_used), None)


def _is_above_one(size: Any) -> bool:
    return isinstance(size, int) and size > 1

"""Refusing, before any step, an engine that dsbatch cannot drive."""

from typing import Any

import deepspeed
from deepspeed.runtime.pipe import schedule
from deepspeed.runtime.pipe.engine import PipelineEngine
from torch import nn

from dsbatch.errors import SettingError
from dsbatch.job_files.deepspeed.rules import UNSCALED_FP16, has_unscaled_fp16
from dsbatch.job_files.syntax.document import lookup

OLDEST = (0, 19, 3)
"""Before this version, a pipeline divided its gradients by the accumulation twice."""
_LAST_UNSCALED_FP16 = (0, 20, 4)

# The attributes that this package reads, assigns or replaces. Assigning to one that DeepSpeed has renamed
# would fail silently.
_OF_ANY_ENGINE = (
    "allreduce_gradients basic_optimizer data_parallel_group dp_world_size enable_backward_allreduce "
    "get_data_types global_samples losses lr_scheduler micro_steps monitor set_train_batch_size "
    "set_gradient_accumulation_boundary set_train_micro_batch_size skipped_steps timers tput_timer "
    "_is_gradient_accumulation_boundary _take_model_step"
)
_OF_A_PIPELINE = (
    "_INSTRUCTION_MAP _allocate_or_extend_buffers dynamic_shape first_output_send grid loss micro_batch_size "
    "micro_batches pipe_buffers reset_activation_shape total_loss"
)
_INSTRUCTIONS = (
    "BackwardPass ForwardPass LoadMicroBatch RecvActivation RecvGrad ReduceTiedGrads SendActivation SendGrad"
)


def check_engine(engine: Any) -> None:
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise SettingError(
            f"attach takes the engine that deepspeed.initialize returns, not a {type(engine).__name__}."
        )
    if missing := _missing_internals(engine):
        raise SettingError(
            f"DeepSpeed {deepspeed.__version__} differs from what dsbatch expects ({missing}), "
            "so install a version from 0.19.3 to 0.20.4, or upgrade dsbatch."
        )
    check_fp16(engine._config._param_dict)
    if engine.data_parallel_group is None:
        raise SettingError(
            "dsbatch does not support Ulysses sequence parallelism, whose mpu has no data-parallel group and "
            "whose own loader shards each sample. Start the engine without that mpu to use dsbatch."
        )
    if getattr(engine, "zenflow", False):
        raise SettingError(
            "ZenFlow sets the accumulation itself, so take zenflow out of the config to use dsbatch."
        )
    if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
        raise SettingError(
            "dsbatch steps the engine itself, so take managed_gradient_accumulation out of the config."
        )
    if lookup(engine._config._param_dict, "data_efficiency", "data_sampling", "dynamic_batching", "enabled"):
        raise SettingError(
            "Batches by tokens have no single micro-batch, so turn dynamic_batching off to use dsbatch."
        )
    if engine.basic_optimizer is None:
        raise SettingError(
            "The engine has no optimizer, so give deepspeed.initialize one, or name one in the config."
        )


def check_fp16(config: dict[str, Any], *, is_asked_for: bool = False) -> None:
    """`is_asked_for` is as for `has_unscaled_fp16`."""
    if has_unscaled_fp16(config, is_asked_for=is_asked_for) and (_version() or OLDEST) <= _LAST_UNSCALED_FP16:
        raise SettingError(f"{UNSCALED_FP16} Use ZeRO stage 1, which makes the same update, or bf16.")


def can_drop_a_step(engine: Any) -> bool:
    """False if the ranks cannot be brought back in step after an OOM on one, or if that is untested."""
    if engine.has_moe_layers or getattr(engine, "sequence_parallel_size", 1) > 1:
        return False  # No rank can complete an all-to-all for another.
    if any(isinstance(module, nn.SyncBatchNorm) for module in engine.module.modules()):
        return False
    if isinstance(engine, PipelineEngine):
        # The last two change what a stage sends, in ways that a stage cannot imitate after an OOM.
        return not (engine.is_model_parallel or engine.has_attention_mask or engine.has_bool_tensors)
    zero = engine._config.zero_config
    offloads = filter(None, (zero.offload_param, zero.offload_optimizer))
    return not (
        engine.mp_world_size > 1
        or engine.autotp_size() > 1
        or engine.is_deepcompile_enabled()  # Its collectives are issued from C++, and cannot be logged.
        or getattr(deepspeed.comm.comm, "ccl_backend", None) is deepspeed.comm.comm.cdb
        or any(each.device == "nvme" or getattr(each, "super_offload", False) for each in offloads)
        or max(zero.zero_hpz_partition_size, getattr(zero, "mics_shard_size", 1)) > 1
        or zero.zero_quantized_weights
        or zero.zero_quantized_nontrainable_weights
        or zero.zero_quantized_gradients
    )


def _version() -> tuple[int, ...] | None:
    numbers = deepspeed.__version__.partition("+")[0].split(".")[:3]
    return tuple(map(int, numbers)) if all(map(str.isdigit, numbers)) else None


def _missing_internals(engine: Any) -> str | None:
    if (_version() or OLDEST) < OLDEST:
        return "it is too old"
    names = _OF_ANY_ENGINE.split() + _OF_A_PIPELINE.split() * isinstance(engine, PipelineEngine)
    missing = [name for name in names if not hasattr(engine, name)]
    if isinstance(engine, PipelineEngine) and not missing:
        known = engine._INSTRUCTION_MAP
        missing = [name for name in _INSTRUCTIONS.split() if getattr(schedule, name, None) not in known]
    return f"it has no {missing[0]}" if missing else None

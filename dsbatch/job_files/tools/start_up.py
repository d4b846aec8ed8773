"""The combinations of settings at which the Trainer and LLaMA-Factory stop before their first step."""

from collections.abc import Iterator

from dsbatch.job_files.deepspeed.rules import zero_stage
from dsbatch.job_files.findings import Finding, error
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.document import lookup
from dsbatch.job_files.syntax.model_config import local_model_config
from dsbatch.job_files.tools.options import DEEPSPEED, UNKNOWN, Options, as_size

STAGE = f"{DEEPSPEED}.zero_optimization.stage"
_MICRO = "per_device_train_batch_size"
_ACCUMULATION = "gradient_accumulation_steps"
_NOT_AT_ZERO_3 = "predict_with_generate", "pissa_init", "pure_bf16", "use_unsloth", "use_kt"
_LOW_RANK_OPTIMIZERS = "galore", "apollo"
DEQUANTIZED = "mxfp4", "fp8"
"""LLaMA-Factory loads a model with one of these `quant_method`s in half precision."""


def _stage_of(options: Options) -> int | None:
    """None if the job has no DeepSpeed config that could be read."""
    config = options.value(DEEPSPEED)
    return zero_stage(config) if isinstance(config, dict) else None


def _is_on(options: Options, key: str) -> bool:
    return options.value(key) is True


def trainer_findings(options: Options) -> Iterator[Finding]:
    if _stage_of(options) is None:
        return
    if _is_on(options, "save_only_model") and _is_on(options, "load_best_model_at_end"):
        cause = "Under DeepSpeed, the Trainer refuses save_only_model together with load_best_model_at_end."
        yield error(
            "save_only_model",
            cause,
            setting("save_only_model", False),
            setting("load_best_model_at_end", False),
        )
    if _is_on(options, "auto_find_batch_size") and _stage_of(options) == 3:
        cause = "The Trainer refuses auto_find_batch_size at ZeRO 3."
        yield error("auto_find_batch_size", cause, setting("auto_find_batch_size", False), setting(STAGE, 2))
    if options.value("fsdp") and options.value("fsdp") is not UNKNOWN:
        yield error("fsdp", "The Trainer refuses fsdp together with DeepSpeed.", setting("fsdp", False))


def llamafactory_findings(options: Options) -> Iterator[Finding]:
    yield from _of_packing(options)
    stage = _stage_of(options)
    for name in _LOW_RANK_OPTIMIZERS:
        key = f"use_{name}"
        if _is_on(options, key) and stage is not None:
            yield error(key, f"LLaMA-Factory refuses {key} under DeepSpeed.", setting(key, False))
        elif (
            _is_on(options, key)
            and _is_on(options, f"{name}_layerwise")
            and options.size(_ACCUMULATION, 1) > 1
        ):
            cause = f"LLaMA-Factory refuses gradient accumulation with {name}_layerwise."
            yield error(_ACCUMULATION, cause, setting(f"{name}_layerwise", False), setting(_ACCUMULATION, 1))
    if _is_on(options, "use_badam") and stage in (0, 1, 2):
        yield error(
            "use_badam", "LLaMA-Factory runs use_badam on several ranks only at ZeRO 3.", setting(STAGE, 3)
        )
    if stage == 3:
        for key in _NOT_AT_ZERO_3:
            if _is_on(options, key):
                yield error(
                    key, f"LLaMA-Factory refuses {key} at ZeRO 3.", setting(key, False), setting(STAGE, 2)
                )
        if weights := _unshardable_weights(options):
            yield error(STAGE, f"LLaMA-Factory refuses {weights} at ZeRO 3.", setting(STAGE, 2))


def _of_packing(options: Options) -> Iterator[Finding]:
    if not _is_on(options, "neat_packing"):
        return
    if (kind := options.value("stage")) not in (None, "sft", UNKNOWN):
        cause = f"LLaMA-Factory takes neat_packing only in stage sft, not in {str(kind)[:40]}."
        yield error("neat_packing", cause, setting("neat_packing", False))
    elif options.value("flash_attn") == "fa2" and (size := options.size(_MICRO, 8)) > 1:
        cause = f"With neat_packing and flash_attn fa2, LLaMA-Factory takes only micro-batch 1, not {size}."
        yield error(_MICRO, cause, [((_MICRO, 1), (_ACCUMULATION, size * options.size(_ACCUMULATION, 1)))])


def _unshardable_weights(options: Options) -> str | None:
    model = options.value("model_name_or_path")
    content = local_model_config(model) if isinstance(model, str) else {}
    if method := lookup(content, "quantization_config", "quant_method"):
        return None if method in DEQUANTIZED else f"a model that was quantized with {str(method)[:40]}"
    bits = as_size(options.value("quantization_bit"))
    method = options.value("quantization_method")
    if bits and method in ("hqq", "eetq"):
        return f"quantization_method {method}"
    return f"quantization_bit {bits}" if bits and bits != 4 else None

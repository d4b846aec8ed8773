"""The settings at which the Trainer and LLaMA-Factory stop before their first step."""

import json
from pathlib import Path

import pytest

from dsbatch.errors import DsbatchError
from tests.job_files.tools.jobs import LLAMA_FACTORY, SIZES, errors, resized


def at_stage(stage, settings):
    return f"{LLAMA_FACTORY}{SIZES}deepspeed: {{zero_optimization: {{stage: {stage}}}}}\n{settings}\n"


@pytest.mark.parametrize(
    "settings",
    [
        *(f"{key}: true" for key in ("predict_with_generate", "pissa_init", "pure_bf16", "use_unsloth")),
        "auto_find_batch_size: true",
        "quantization_bit: 8",
        "quantization_method: hqq\nquantization_bit: 4",
    ],
)
def test_what_llama_factory_refuses_only_at_zero_3(settings):
    [message] = errors(at_stage(3, settings), 4)
    assert settings.partition(":")[0] in message and "zero_optimization.stage to 2" in message
    assert not errors(at_stage(2, settings), 4)


@pytest.mark.parametrize(("method", "is_refused"), [("gptq", True), ("awq", True), ("mxfp4", False)])
def test_a_model_that_was_quantized_beforehand(method, is_refused):
    Path("m").mkdir()
    Path("m/config.json").write_text(json.dumps({"quantization_config": {"quant_method": method}}))
    assert bool(errors(at_stage(3, ""), 4)) == is_refused
    assert not errors(at_stage(2, ""), 4)


def test_qlora_runs_at_zero_3():
    assert not errors(at_stage(3, "quantization_bit: 4"), 4)


def test_optimizers_that_need_another_engine():
    assert "use_galore" in errors(at_stage(2, "use_galore: true"), 4)[0]
    assert "only at ZeRO 3" in errors(at_stage(2, "use_badam: true"), 4)[0]
    layerwise = f"{LLAMA_FACTORY}{SIZES}use_apollo: true\napollo_layerwise: true\n"
    assert "gradient accumulation" in errors(layerwise, 1)[0]


def test_neat_packing_under_flash_attention_keeps_micro_batch_1():
    packed = "neat_packing: true\nflash_attn: fa2"
    [message] = errors(at_stage(2, packed), 4)
    assert "gradient_accumulation_steps to 8" in message
    valid = at_stage(2, packed).replace("batch_size: 2", "batch_size: 1")
    assert "batch_size: 1\ngradient_accumulation_steps: 8" in resized(valid, 2, 4).job.source.text
    with pytest.raises(DsbatchError, match="only micro-batch 1"):
        resized(valid, 2, 4, micro_batch=2)

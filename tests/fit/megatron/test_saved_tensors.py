"""The memory estimate, tested against the tensors that megatron-core's models hold on a CPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dsbatch.fit.megatron.transformer_memory import Transformer
from dsbatch.job_files.megatron.arguments import Arguments

DENSE = {"num_layers": 4, "hidden_size": 128, "num_attention_heads": 4, "ffn_hidden_size": 256}
DENSE |= {"tokens": 64, "vocabulary": 128, "swiglu": True, "bf16": True}
DENSE |= {"hidden_dropout": 0.0, "attention_dropout": 0.0}  # On a CPU, dropout does not keep a boolean mask.
MOE = DENSE | {"num_moe_experts": 4, "moe_ffn_hidden_size": 192, "moe_router_topk": 2}
MOE |= {"moe_token_dispatcher_type": "alltoall", "moe_shared_expert_intermediate_size": 160}
MLA = DENSE | {"multi_latent_attention": True, "q_lora_rank": 48, "kv_lora_rank": 32, "rope_type": "rope"}
MLA |= {"qk_head_dim": 32, "qk_pos_emb_head_dim": 16, "v_head_dim": 32}
MLA |= {"normalization": "LayerNorm"}  # On a CPU, RMSNorm is not fused and saves two copies in fp32.
RENAMED = {"tokens": "seq_length", "vocabulary": "vocab_size", "num_moe_experts": "num_experts"}
AS_ON_A_CPU = {"gpus": 1, "micro-batch-size": 1, "transformer-impl": "local"}
AS_ON_A_CPU |= dict.fromkeys(
    ("no-masked-softmax-fusion", "attention-softmax-in-fp32", "untie-embeddings-and-output-weights"), True
)


def selective(*modules):
    return {"recompute_granularity": "selective", "recompute_modules": list(modules)}


def full(method, layers):
    return {"recompute_granularity": "full", "recompute_method": method, "recompute_num_layers": layers}


CASES = {
    "dense": DENSE,
    "gelu": DENSE | {"swiglu": False},
    "fp32": DENSE | {"bf16": False},
    "mtp": DENSE | {"mtp_num_layers": 1},
    "block": DENSE | full("block", 1),
    **{module: DENSE | selective(module) for module in ("core_attn", "mlp", "layernorm")},
    "experts": MOE,
    **{module: MOE | selective(module) for module in ("moe", "shared_experts")},
    "moe_act": MOE | selective("moe_act") | {"moe_grouped_gemm": True},
    "moe and layernorm": MOE | selective("moe", "layernorm"),
    "moe_layer_recompute": MOE | {"moe_layer_recompute": True},
    "mlp of the dense layer": MOE | selective("mlp") | {"moe_layer_freq": [0, 1, 1, 1]},
    "latent": MLA,
    "mla_up_proj": MLA | selective("mla_up_proj"),
}
GRADIENTS = {f"in_bf16={each}": DENSE | {"grad_reduce_in_bf16": each} for each in (False, True)}


@pytest.fixture(scope="module")
def measured():
    cases = CASES | GRADIENTS
    command = [sys.executable, Path(__file__).with_name("saved_tensors.py"), json.dumps([*cases.values()])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return dict(zip(cases, json.loads(result.stdout.splitlines()[-1]), strict=True))


def model_of(settings, **more):
    flags = {
        RENAMED.get(name, name).replace("_", "-"): " ".join(value) if name == "recompute_modules" else value
        for name, value in (settings | more).items()
    }
    return Transformer(Arguments({}).changed(flags | AS_ON_A_CPU), 1)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.launches
def test_saved_activations_and_parameters(measured, name):
    model = model_of(CASES[name])
    # The estimate counts a copy of the experts' outputs, which these layers do not save.
    most = 1.08 if "num_moe_experts" in CASES[name] else 1.02
    assert 0.97 <= model.saved_bytes(0) / measured[name]["saved_bytes"] <= most
    assert sum(model.parameters(0)) == measured[name]["parameters"]


@pytest.mark.parametrize(
    ("module", "plain"),
    [
        ("core_attn", "dense"),
        ("mlp", "dense"),
        ("layernorm", "dense"),
        ("shared_experts", "experts"),
        ("mla_up_proj", "latent"),
    ],
)
@pytest.mark.launches
def test_what_a_module_saves(measured, module, plain):
    ours = model_of(CASES[plain]).saved_bytes(0) - model_of(CASES[module]).saved_bytes(0)
    assert ours == pytest.approx(measured[plain]["saved_bytes"] - measured[module]["saved_bytes"], rel=0.06)


@pytest.mark.parametrize("name", GRADIENTS)
@pytest.mark.launches
def test_gradients_between_steps_and_during_one(measured, name):
    model = model_of(GRADIENTS[name], tokens=2)
    count, memory = sum(model.parameters(0)), next(model.stages())
    between, during = measured[name]["gradient_bytes"]
    assert memory.weights - 2 * count == between
    # The activations are freed before the optimizer copies the gradients.
    peak = (2 + 12) * count + max(during, between + memory.activations)
    assert memory.total - memory.overhead == peak

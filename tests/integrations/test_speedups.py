"""The speed-ups on transformers' own models in one process, against the unmodified model."""

from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils.rnn import pad_sequence

from dsbatch.integrations.speedups import chunked_loss
from dsbatch.integrations.speedups.absent_logits import AbsentLogits
from dsbatch.integrations.speedups.findings import CannotChunk, CannotPack
from dsbatch.integrations.speedups.layers import LayerCheckpointing
from dsbatch.integrations.speedups.model_calls import ModelCalls
from dsbatch.monitor.batch_dependence import model_obstacle
from dsbatch.monitor.loss.reading import LossReader, RowFactors
from dsbatch.policy.shape_model import Load
from dsbatch.policy.speedups import Speedups
from tests.emulated_gpu import flash_attention

WORDS = 50
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
HEADS = {"num_key_value_heads": 1, "head_dim": 8}
MODELS = {
    "llama": HEADS | {"tie_word_embeddings": True},
    "mistral": HEADS | {"sliding_window": 3},
    "gemma2": HEADS | {"final_logit_softcapping": 0.5, "sliding_window": 4, "attn_implementation": "eager"},
    "cohere": {"num_key_value_heads": 1, "logit_scale": 0.3},
    "granite": {"num_key_value_heads": 1, "logits_scaling": 3.0},
    "phi": {},  # Its head has a bias.
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "qwen3_moe": HEADS | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
}
ALL = Speedups(chunks_loss=True, packs=True)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_loss, "_LEAST_CHUNK_LOGITS", 1)


def model_of(kind="llama", **options):
    options = SIZES | MODELS.get(kind, {}) | options
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(kind, vocab_size=WORDS, use_cache=False, **tokens, **options)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).train()


def batch_of(lengths=(9, 2, 14, 5), prompt=1, side="right"):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(1, WORDS, (length,), generator=generator) for length in lengths]
    tokens = pad_sequence(rows, batch_first=True, padding_side=side)
    labels = tokens.masked_fill(tokens == 0, -100)
    labels[:, :prompt] = -100
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def proven(model):
    calls = ModelCalls(model, model)
    assert not any(calls.obstacles().values())
    model.eval()
    calls.probe_loss()
    calls.probe_packing(64)
    model.train()
    return calls


def result_of(model, batch, calls=None, speedups=ALL, layers=None, weigh=lambda loss: 3 * loss):
    model.zero_grad()
    torch.manual_seed(1)
    with ExitStack() as undo:
        if calls:
            calls.install(undo, speedups)
        if layers:
            layers.install(undo, speedups.plain_layers, Load(64, 16))
        loss = weigh(model(**batch).loss)
        loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters() if weight.grad is not None}
    return loss.detach(), gradients


@pytest.mark.parametrize("kind", MODELS)
def test_a_pack_with_its_loss_in_chunks_has_the_models_own_gradient(kind):
    model = model_of(kind)
    torch.testing.assert_close(result_of(model, batch_of(), proven(model)), result_of(model, batch_of()))


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
@pytest.mark.parametrize(
    "adapter",
    [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}],
    ids=["LoRA", "copy"],
)
def test_a_head_with_an_adapter_scores_only_the_labels(kind, adapter):
    config = peft.LoraConfig(r=2, init_lora_weights=False, **{"target_modules": ["q_proj"]} | adapter)
    model = peft.get_peft_model(model_of(kind, tie_word_embeddings=False), config)
    found = result_of(model, batch_of(), proven(model))
    torch.testing.assert_close(found, result_of(model, batch_of()))
    assert any("lm_head" in name for name in found[1])


@settings(max_examples=40)
@given(
    st.lists(st.integers(1, 20), min_size=1, max_size=5),
    st.integers(0, 6),
    st.builds(Speedups, st.integers(0, 3), st.booleans(), st.booleans()),
    st.sampled_from([None, True, False]),
    st.booleans(),
)
def test_any_speedups_keep_the_gradient_of_any_batch(lengths, prompt, speedups, is_reentrant, has_lora):
    model = model_of()
    if is_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    if has_lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    batch = batch_of(lengths, prompt) | {"num_items_in_batch": 7}
    found = result_of(model, batch, proven(model), speedups, LayerCheckpointing(model))
    torch.testing.assert_close(found, result_of(model, batch), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
def test_half_precision_is_as_near_to_fp32_as_without_the_speedups(precision):
    def flat(*arguments):
        with torch.autocast("cpu", enabled=precision == "autocast" and bool(arguments)):
            gradients = result_of(model, batch_of(), *arguments, weigh=lambda loss: 256 * loss)[1]
        return torch.cat([gradient.flatten().float() for gradient in gradients.values()])

    model = model_of()
    exact = flat()
    model.to({"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision, torch.float32))
    assert (flat(proven(model)) - exact).norm() < 1.5 * (flat(None) - exact).norm()


def test_the_loss_is_read_as_the_models_own_and_can_be_weighted_by_target():
    model, batch, readings = model_of(), batch_of(), []
    factors = RowFactors(torch.linspace(0, 2, int((batch["labels"][:, 1:] != -100).sum())))

    def weigh(loss):
        tail = LossReader("auto").read(loss, batch, 4)
        readings.append(tail.kept.full_reading(batch, 4))
        return tail.weighted([factors])

    ours = result_of(model, batch, proven(model), weigh=weigh)
    torch.testing.assert_close(ours, result_of(model, batch, weigh=weigh))
    assert readings[0].form == readings[1].form and readings[0].obstacle is None


@pytest.mark.parametrize(
    "read",
    [
        lambda outputs: outputs.logits.argmax(-1),
        lambda outputs: outputs[1][:, :-1],
        lambda outputs: (2 * outputs["logits"].detach().float()).mean(),
        lambda outputs: outputs.logits.data,
        lambda outputs: torch.cat([outputs.logits]),
    ],
)
def test_no_code_can_read_the_logits_that_were_left_out(read):
    model = model_of()
    with ExitStack() as undo:
        proven(model).install(undo, ALL)
        outputs = model(**batch_of())
    assert outputs.logits.shape == (4, 14, WORDS)
    with pytest.raises(CannotChunk, match="keeps the logits"):
        AbsentLogits.check_none_is_kept()
    with pytest.raises(CannotChunk, match="reads the logits"):
        read(outputs)


def test_evaluation_gets_the_logits():
    model = model_of()
    with torch.no_grad(), ExitStack() as undo:
        expected = model(**batch_of()).logits
        proven(model).install(undo, ALL)
        assert torch.equal(model(**batch_of()).logits, expected)


@pytest.mark.parametrize(
    "batch",
    [
        batch_of(side="left"),
        batch_of() | {"labels": batch_of()["input_ids"]},
        batch_of() | {"position_ids": torch.arange(14)[None]},
    ],
    ids=["left padding", "labels on padding", "positions"],
)
def test_a_batch_that_needs_its_padding_is_not_packed(batch):
    model = model_of()
    with pytest.raises(CannotPack):
        result_of(model, batch, proven(model))


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lfm2", {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention", "conv"]}),
        ("llama4_text", HEADS | {"floor_scale": 40, "no_rope_layer_interval": 1, "moe_layers": []}),
    ],
)
def test_the_probe_finds_a_model_whose_samples_would_change_in_a_pack(kind, options):
    model = model_of(kind, **options).eval()
    with pytest.raises(CannotPack, match="other values"):
        ModelCalls(model, model).probe_packing(64)


def test_an_adapter_that_reads_the_whole_row_is_not_packed():
    config = peft.LoraConfig(task_type="CAUSAL_LM", alora_invocation_tokens=[3, 4])
    model = peft.get_peft_model(model_of(), config)
    assert "adapter" in ModelCalls(model, model).obstacles()["packing"]


def test_a_head_whose_adapter_reads_the_whole_batch_keeps_its_logits():
    config = peft.LoraConfig(target_modules=["lm_head"], velora_config={"num_groups": 4})
    model = peft.get_peft_model(model_of(tie_word_embeddings=False), config)
    assert "plain LoRA" in ModelCalls(model, model).obstacles()["chunked_loss"]
    assert "VeLoRA" in model_obstacle(model)


def test_a_copied_head_that_is_tied_to_the_embedding_has_its_classes():
    config = peft.LoraConfig(modules_to_save=["embed_tokens", "lm_head"], ensure_weight_tying=True)
    model = peft.get_peft_model(model_of(), config)
    assert proven(model).loss.classes == WORDS


def test_layers_whose_recomputation_changes_a_buffer_stay_as_they_are():
    model = model_of()
    torch.nn.utils.parametrizations.spectral_norm(model.model.layers[0].mlp.up_proj)
    assert "statistics" in LayerCheckpointing(model).obstacle()


def test_a_second_derivative_is_not_lost_in_silence():
    def penalised(loss):
        [gradient] = torch.autograd.grad(loss, model.model.norm.weight, create_graph=True)
        return loss + gradient.norm()

    model = model_of()
    with pytest.raises(CannotChunk, match="second derivative"):
        result_of(model, batch_of(), proven(model), weigh=penalised)


def test_a_fused_loss_and_a_users_hook_are_left_alone():
    fused, hooked = model_of(), model_of()
    fused.forward = lambda **_: None
    hooked.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    assert "fused" in ModelCalls(fused, fused).obstacles()["chunked_loss"]
    assert ModelCalls(hooked, hooked).obstacles()["chunked_loss"] is None
    assert "your own" in ModelCalls(hooked, hooked).obstacles()["packing"]
    assert "your own" in LayerCheckpointing(hooked).obstacle()


@pytest.mark.parametrize("is_reentrant", [None, True, False])
@pytest.mark.parametrize("plain_layers", [0, 1, 3])
def test_just_the_chosen_layers_are_recomputed_and_dropout_draws_the_same(is_reentrant, plain_layers):
    model, calls = model_of(attention_dropout=0.3), []
    expected = result_of(model, batch_of())
    if is_reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    for number, layer in enumerate(model.model.layers):
        layer.input_layernorm.register_forward_hook(lambda *_, number=number: calls.append(number))
    found = result_of(model, batch_of(), None, Speedups(plain_layers), LayerCheckpointing(model))
    torch.testing.assert_close(found, expected)
    assert sorted(calls[3:]) == list(range(3 - plain_layers))


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_layer_that_reentrant_checkpointing_leaves_without_a_gradient_still_gets_none():
    model = model_of(tie_word_embeddings=False)
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    model.get_input_embeddings().requires_grad_(False)
    _, gradients = result_of(model, batch_of(), None, Speedups(3), LayerCheckpointing(model))
    assert (
        gradients.keys() == result_of(model, batch_of())[1].keys() == {"model.norm.weight", "lm_head.weight"}
    )


def test_a_layers_activations_are_measured_once_it_is_plain():
    def saved_bytes(plain_layers):
        storages = {}

        def keep(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with ExitStack() as undo, torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            LayerCheckpointing(model).install(undo, plain_layers, Load(64, 16))
            model(**batch_of())
        weights = {weight.data_ptr() for weight in model.parameters()}
        return sum(
            tensor.untyped_storage().nbytes() for key, tensor in storages.items() if key not in weights
        )

    model = model_of()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    layers = LayerCheckpointing(model)
    assert layers.measured_layers == 0
    result_of(model, batch_of(), None, Speedups(1), layers)
    assert layers.measured_layers == 3
    assert 1 <= layers.memory.saved_bytes / (saved_bytes(3) - saved_bytes(2)) < 1.2


@pytest.mark.parametrize(
    ("kind", "dtype", "options", "kernel_layers"),
    [
        ("llama", torch.bfloat16, {}, 3),
        ("granite", torch.float16, {"attention_multiplier": 0.1}, 3),
        ("llama", torch.float32, {}, 0),
        ("llama", torch.bfloat16, {"head_dim": 6}, 0),
        ("mistral", torch.bfloat16, {}, 0),
    ],
    ids=["bf16", "another scale", "fp32", "an odd head size", "a sliding window"],
)
def test_on_a_gpu_a_pack_takes_pytorchs_kernel_wherever_that_fits(gpu, kind, dtype, options, kernel_layers):
    def flat(*arguments):
        gradients = result_of(model, batch, *arguments)[1]
        return torch.cat([gradient.flatten().float() for gradient in gradients.values()])

    model = model_of(kind, **options).cuda()
    batch = {name: tensor.cuda() for name, tensor in batch_of().items()}
    exact = flat()
    calls = proven(model.to(dtype))
    earlier_calls = flash_attention.calls
    packed = flat(calls)
    assert flash_attention.calls - earlier_calls == kernel_layers
    assert (packed - exact).norm() < 1.5 * (flat() - exact).norm() + 1e-5 * exact.norm()

import pytest

from dsbatch.fit.megatron.transformer_memory import Transformer, bubble_fraction
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.megatron.arguments import HEADS, LAYERS, MICRO, PP, SEQUENCE, TP, Arguments

S, H, A, T = 2048, 12288, 96, 8
GPT3 = {GPUS: 128, TP: T, PP: 8, MICRO: 1, LAYERS: 96, "hidden-size": H, HEADS: A, SEQUENCE: S, "bf16": True}
STAGE_LAYERS = GPT3[LAYERS] // GPT3[PP]


def model(*switches, **settings):
    flags = GPT3 | {"attention-backend": "unfused"} | dict.fromkeys(switches, True)
    return Transformer(
        Arguments({}).changed(flags | {k.replace("_", "-"): v for k, v in settings.items()}), 64
    )


@pytest.mark.parametrize(
    ("switches", "factor"),
    [
        ((), 10 + 24 / T + 5 * A * S / (H * T)),
        (("sequence-parallel",), 34 / T + 5 * A * S / (H * T)),
        (("recompute-activations",), 10 + 24 / T),
        (("sequence-parallel", "recompute-activations"), 34 / T),
    ],
)
def test_a_layer_keeps_what_korthikanti_et_al_give_in_their_table_2(switches, factor):
    assert model(*switches).saved_bytes(0) / STAGE_LAYERS == pytest.approx(S * H * factor)


def test_the_first_stage_of_gpt3():
    plain, sharded = (next(each.stages()) for each in (model(), model("use-distributed-optimizer")))
    assert (plain.weights + plain.optimizer) / 18 == pytest.approx(175e9 / 64, rel=0.03)
    assert sharded.optimizer == pytest.approx(plain.optimizer / 2)
    layer_bytes = model().saved_bytes(0) / STAGE_LAYERS
    assert plain.activations == pytest.approx(96 * layer_bytes)
    redone = next(model(recompute_granularity="full").stages())
    assert redone.activations == pytest.approx(96 * 2 * S * H + layer_bytes)


def test_virtual_stages_shrink_the_pipeline_bubble():
    assert (bubble_fraction(1, 1, 1), bubble_fraction(4, 1, 1), bubble_fraction(4, 4, 3)) == (0, 0.75, 0.2)


def test_gradients_in_bf16_save_two_bytes_for_each_parameter_of_llama_3_8b():
    flags = {GPUS: 8, MICRO: 1, LAYERS: 32, "hidden-size": 4096, "ffn-hidden-size": 14336, HEADS: 32}
    flags |= {SEQUENCE: 8192, "num-query-groups": 8, "vocab-size": 128256, "normalization": "RMSNorm"}
    switches = ("bf16", "swiglu", "group-query-attention", "untie-embeddings-and-output-weights")
    plain = Arguments({}).changed(flags | dict.fromkeys((*switches, "use-distributed-optimizer"), True))
    before, after = (
        next(Transformer(each, 8).stages()) for each in (plain, plain.changed({"grad-reduce-in-bf16": True}))
    )
    assert before.weights - after.weights == 2 * 8_030_261_248
    assert (before.optimizer, before.activations) == (after.optimizer, after.activations)


def test_recompute_modules_need_selective_recomputation():
    assert model(recompute_modules="mlp").saved_bytes(0) == model().saved_bytes(0)


def test_a_long_table_of_learned_positions_is_counted():
    learned, rotary = (
        model(max_position_embeddings=32768, position_embedding_type=kind).parameters(0)[0]
        for kind in ("learned_absolute", "rope")
    )
    assert learned - rotary == 32768 * H


def test_only_swiglu_narrows_the_default_mlp():
    assert model("quick-geglu").parameters(0) == model("quick-geglu", ffn_hidden_size=4 * H).parameters(0)
    assert model("swiglu").parameters(0) == model("swiglu", ffn_hidden_size=8 * H // 3).parameters(0)

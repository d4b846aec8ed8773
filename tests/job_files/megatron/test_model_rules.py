"""The rules on layouts, recomputation and experts, tested against megatron-core's own code."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.megatron.arguments import (
    COUNTED_ENDS,
    END_LAYERS,
    HEADS,
    LAYERS,
    LAYOUT,
    PP,
    TP,
    Arguments,
)
from dsbatch.job_files.megatron.rules import LAYOUT_RULES, MODEL_RULES, applied
from dsbatch.job_files.megatron.rules.partitions import even_layouts
from tests.job_files.megatron.launches import MEGATRON, messages

pytestmark = pytest.mark.filterwarnings("ignore")


def passes(flags):
    found = applied((*LAYOUT_RULES, *MODEL_RULES), Arguments({}).changed(flags))
    return not any(each.level == "error" for each in found)


def runs(action):
    try:
        action()
    except (AssertionError, ValueError, RuntimeError, IndexError):
        return False
    return True


def config(layers=2, **settings):
    import torch
    from megatron.core.transformer import TransformerConfig

    sizes = {"num_layers": layers, "hidden_size": 8, "num_attention_heads": 2}
    return TransformerConfig(**sizes, pipeline_dtype=torch.float32, **settings)


def config_with_layout(text, layers, pp, mtp):
    return config(
        layers,
        pipeline_model_parallel_size=pp,
        pipeline_model_parallel_layout=text,
        mtp_num_layers=mtp or None,
    )


@pytest.fixture(scope="module", autouse=True)
def imported():
    config()  # Hypothesis would take the time of the import for that of an example.


@given(
    st.sampled_from(["E", "E", "E", "", "tE", "|E"]),
    st.lists(st.sampled_from(["t", "t*2", "|", "(t|)*2"]), max_size=5).map("".join),
    st.sampled_from(["L", "L", "mL", "m|L", "mmL", "m|mL", "m||L", "mtL", "", "LL", "xL"]),
    st.sampled_from([2, 3]),
    st.sampled_from([0, 0, 0, 1]),
    st.sampled_from([0, 0, 0, 1]),
)
def test_layouts(start, middle, end, pp, more_layers, more_mtp):
    text = f"{start}t|{middle}{end}"
    layers, mtp = text.count("t") + text.count("*2") + more_layers, text.count("m") + more_mtp
    flags = {GPUS: pp, PP: pp, LAYERS: layers, LAYOUT: text, "mtp-num-layers": mtp}
    assert runs(lambda: config_with_layout(text, layers, pp, mtp)) == passes(flags)


@given(st.integers(1, 70), st.integers(2, 8), st.integers(1, 20), st.integers(0, 2))
def test_an_offered_layout_is_one_that_megatron_accepts(layers, pp, segments, mtp):
    flags = {PP: pp, LAYERS: layers, LAYOUT: f"E{'|' * (segments - 1)}L", "mtp-num-layers": mtp}
    offers = even_layouts(Arguments({}).changed(flags))
    assert offers and all(config_with_layout(text, layers, pp, mtp) for ((_, text),) in offers)


@given(
    st.sampled_from([10, 12, 22, 23, 24]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from([None, 2]),
    st.integers(1, 6),
    st.sampled_from(["uniform", "uniform", "block"]),
    st.sampled_from([{}, {}, {END_LAYERS[1]: 4}, {COUNTED_ENDS[1]: True}, dict.fromkeys(COUNTED_ENDS, True)]),
)
def test_recomputation_groups(layers, pp, virtual, group, method, ends):
    from megatron.core.transformer import transformer_block as block

    virtual = virtual if pp > 1 else None

    def forward():
        settings = config(
            layers,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=virtual,
            num_layers_in_last_pipeline_stage=ends.get(END_LAYERS[1]),
            **{flag.replace("-", "_"): flag in ends for flag in COUNTED_ENDS},
            recompute_granularity="full",
            recompute_method=method,
            recompute_num_layers=group,
        )
        for rank in range(pp):
            for stage in range(virtual) if virtual else [None]:
                count = block.get_num_layers_to_build(settings, stage, rank)
                built = [lambda **_: (None, None)] * count
                chunk = SimpleNamespace(
                    config=settings, num_layers_per_pipeline_rank=count, _get_layer=built.__getitem__
                )
                block.TransformerBlock._checkpointed_forward(chunk, *[None] * 7, False)

    flags = {GPUS: pp, PP: pp, LAYERS: layers, "num-virtual-stages-per-pipeline-rank": virtual or False}
    flags |= {"recompute-granularity": "full", "recompute-method": method, "recompute-num-layers": group}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(block.tensor_parallel, "checkpoint", lambda function, _, *inputs: function(*inputs))
        assert runs(forward) == passes(flags | ends)


@pytest.mark.parametrize("granularity", ["full", "selective"])
@pytest.mark.parametrize("method", ["uniform", None])
@pytest.mark.parametrize("group", [1, None])
def test_recomputation_settings(granularity, method, group):
    settings = {
        "recompute_granularity": granularity,
        "recompute_method": method,
        "recompute_num_layers": group,
    }
    flags = {name.replace("_", "-"): value or False for name, value in settings.items()}
    is_refused_by_validate_args = granularity == "selective" and method is not None
    assert (runs(lambda: config(**settings)) and not is_refused_by_validate_args) == passes(flags)


@given(
    *(
        st.sampled_from(values)
        for values in ([4, 6, 8], [2, 4, 8], [None, 2, 4], [None, 1, 2, 4], [1, 2], [False, True])
    )
)
def test_routers_and_biases(experts, top_k, groups, top_groups, tp, has_bias):
    import torch
    from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function

    router = {"moe_router_topk": top_k, "moe_router_num_groups": groups, "moe_router_group_topk": top_groups}

    def route():
        config(num_moe_experts=experts, tensor_model_parallel_size=tp, add_bias_linear=has_bias, **router)
        topk_routing_with_score_function(
            torch.zeros(2, experts), top_k, num_groups=groups, group_topk=top_groups
        )

    flags = {name.replace("_", "-"): value or False for name, value in router.items()}
    flags |= {"num-experts": experts, TP: tp, "sequence-parallel": True, "disable-bias-linear": not has_bias}
    assert runs(route) == passes(flags)


@pytest.mark.parametrize(("text", "value"), [("3", 3), ("4", 4), ("[1,0]*3", [1, 0] * 3), ("[1]*5", [1] * 5)])
def test_layers_without_rotary_embeddings(text, value):
    assert runs(lambda: config(6, no_rope_freq=value)) == passes({LAYERS: 6, "no-rope-freq": text})


MOE = "--num-experts 8 --disable-bias-linear --sequence-parallel"
FULL = "--recompute-granularity full --recompute-method uniform --recompute-num-layers"


@pytest.mark.parametrize(
    ("flags", "bad", "good", "cause"),
    [
        (f"{MOE} --moe-layer-freq '[0]+[1]*{{}}'", 12, 11, "lists 13 layers"),
        (f"{MOE} --{TP} 4 --moe-ffn-hidden-size {{}}", 770, 768, "the width of an expert"),
        (f"{MOE} --{TP} 4 --moe-shared-expert-intermediate-size {{}}", 770, 768, "intermediate-size, 770"),
        (f"{MOE} --{TP} 4 --moe-ffn-hidden-size 8 --ffn-hidden-size 770 --moe-layer-freq {{}}", 2, 1, "770"),
        (f"{MOE} --moe-token-dispatcher-type flex --expert-model-parallel-size {{}}", 1, 2, "flex"),
        (
            f"{MOE} --expert-model-parallel-size 8 --num-distributed-optimizer-instances {{}}",
            2,
            3,
            "experts, 3",
        ),
        (
            f"{MOE} --expert-model-parallel-size 2 --overlap-moe-expert-parallel-comm --{PP} {{}}",
            2,
            1,
            "virtual",
        ),
        (f"--swiglu --hidden-size 768 --{TP} {{}}", 3, 4, "default --ffn-hidden-size, 2048"),
        (f"--padded-vocab-size 50258 --{TP} {{}}", 4, 2, "--padded-vocab-size, 50258"),
        (f"--mtp-num-layers 1 {FULL} {{}}", 2, 1, "groups of one layer"),
        (
            f"{FULL} 1 --{TP} 2 --distribute-saved-activations {{}}",
            "--sequence-parallel",
            "",
            "does not work",
        ),
        (f"--hybrid-override-pattern 'M*M-' --mamba-num-heads 24 --{TP} {{}}", 3, 4, "Mamba groups"),
        (f"--experimental-attention-variant gated_delta_net --{TP} {{}}", 3, 4, "linear-num-key-heads"),
        (f"--{TP} 4 --cp-comm-type a2a --context-parallel-size {{}}", 2, 3, "a2a"),
        ("--context-parallel-size 2 --cp-comm-type {}", "p2p a2a", "p2p", "2 types for 12 layers"),
        ("--context-parallel-size 4 --hierarchical-context-parallel-sizes 2 {}", 4, 2, "product"),
        (f"--{TP} 2 --tensor-parallel-num-weight-shards {{}}", 16, 8, "weight-shards 16"),
        (f"--cpu-offloading-num-layers 2 --{PP} {{}}", 2, 1, "pipeline parallelism"),
        (f"--defer-embedding-wgrad-compute --{PP} {{}}", 1, 2, "needs pipeline parallelism"),
        (
            f"--fp8-format e4m3 --first-last-layers-bf16 --num-layers-at-end-in-bf16 4 --{PP} {{}}",
            4,
            3,
            "bf16 4",
        ),
        (
            "--perform-rl-step --grpo-prompts-per-step {} --grpo-group-size 4 --grpo-iterations 1",
            8,
            6,
            "rollout",
        ),
    ],
)
def test_a_rule_whose_assertion_is_not_run_here(flags, bad, good, cause):
    text = f"{MEGATRON.format(24)} --{LAYERS} 12 --{HEADS} 12 --micro-batch-size 1 {flags}"
    assert cause in " ".join(messages(text.format(bad)))
    assert not messages(text.format(good))

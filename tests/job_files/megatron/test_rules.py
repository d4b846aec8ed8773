"""The rules, tested against megatron-core's own code."""

from contextlib import suppress
from types import SimpleNamespace

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from dsbatch.fit.megatron.pipeline_chunks import chunks_by_rank
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.megatron.arguments import END_LAYERS, GLOBAL, HEADS, LAYERS, MICRO, PP, TP, Arguments
from dsbatch.job_files.megatron.rules import layout_errors, sizes_of

SPLIT = st.sampled_from([1, 1, 2, 3, 4, 8])
COUNT = st.sampled_from([1, 2, 4, 6, 8, 12, 16, 24, 48])


@pytest.fixture(scope="module")
def core():
    import megatron.core

    return megatron.core


def errors(flags):
    return [finding.message for finding in layout_errors(Arguments({}).changed(flags))]


def accepted(build):
    with suppress(AssertionError, ValueError, RuntimeError):
        return build()
    return None


class Passed(Exception):
    """Megatron has got past its checks, and asks for a process group."""


def stop(*_, **__):
    raise Passed


@given(COUNT, SPLIT, SPLIT, SPLIT, SPLIT)
def test_ranks(core, gpus, tp, pp, cp, ep):
    state = core.parallel_state
    with (
        pytest.MonkeyPatch.context() as patch,
        pytest.raises((Passed, RuntimeError, AssertionError)) as ending,
    ):
        for name, value in (("is_initialized", True), ("get_world_size", gpus), ("get_rank", 0)):
            patch.setattr(state.torch.distributed, name, lambda *_, value=value: value)
        patch.setattr(state, "create_group", stop)
        state.initialize_model_parallel(tp, pp, context_parallel_size=cp, expert_model_parallel_size=ep)
    flags = {GPUS: gpus, TP: tp, PP: pp, "context-parallel-size": cp, "expert-model-parallel-size": ep}
    flags |= {"num-experts": 24, "sequence-parallel": True, "disable-bias-linear": True}
    assert (ending.type is Passed) == (not errors(flags))


@given(COUNT, COUNT, st.integers(1, 12), COUNT, st.booleans())
def test_batches(core, ranks, micro_batch, times, unit, rounds):
    total = times * unit * 4
    theirs = accepted(
        lambda: core.num_microbatches_calculator.ConstantNumMicroBatchesCalculator(
            total, micro_batch, ranks, rounds, 1
        )
    )
    flags = {GPUS: ranks, MICRO: micro_batch, GLOBAL: total, "decrease-batch-size-if-needed": rounds}
    assert bool(theirs) == (not errors(flags))
    assert not theirs or theirs.get() == sizes_of(Arguments({}).changed(flags)).accumulation


@given(COUNT, st.data(), SPLIT)
def test_heads_and_query_groups(core, heads, data, tp):
    groups = data.draw(st.sampled_from([n for n in range(1, heads + 1) if not heads % n]))
    theirs = accepted(
        lambda: core.transformer.TransformerConfig(
            num_layers=1,
            hidden_size=48,
            num_attention_heads=heads,
            num_query_groups=groups,
            tensor_model_parallel_size=tp,
        )
    )
    flags = {GPUS: tp, TP: tp, HEADS: heads, "group-query-attention": True, "num-query-groups": groups}
    assert bool(theirs) == (not errors(flags))


@given(
    st.integers(2, 26),
    st.sampled_from([2, 3, 4]),
    st.sampled_from([None, None, 2, 3]),
    st.tuples(*[st.sampled_from([None, 2, 3, 6])] * 2) | st.tuples(st.booleans(), st.booleans()),
)
def test_layers(core, layers, pp, virtual, ends):
    import torch
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    are_counted = isinstance(ends[0], bool)
    ours = [f"account-for-{part}-in-pipeline-split" for part in ("embedding", "loss")]
    names = [f"num_layers_in_{end}_pipeline_stage" for end in ("first", "last")]
    names, ours = ([flag.replace("-", "_") for flag in ours], ours) if are_counted else (names, END_LAYERS)

    def split():
        config = core.transformer.TransformerConfig(
            num_layers=layers,
            hidden_size=8,
            num_attention_heads=1,
            pipeline_dtype=torch.float32,
            pipeline_model_parallel_size=pp,
            virtual_pipeline_model_parallel_size=virtual,
            **dict(zip(names, ends, strict=True)),
        )
        chunks = range(virtual) if virtual else [None]
        return [sum(get_num_layers_to_build(config, each, rank) for each in chunks) for rank in range(pp)]

    flags = {GPUS: pp, PP: pp, LAYERS: layers, "num-virtual-stages-per-pipeline-rank": virtual or False}
    flags |= {flag: value or False for flag, value in zip(ours, ends, strict=True)}
    theirs = accepted(split)
    assume(not theirs or min(theirs) >= 0)  # Megatron lets a stage have fewer than no layers.
    assert bool(theirs) == (not errors(flags))
    if theirs:
        ranks = chunks_by_rank(Arguments({}).changed(flags))
        assert [sum(chunk.segment.decoder for chunk in chunks) for chunks in ranks] == theirs


@given(st.sampled_from([2, 3, 4]), st.integers(1, 20), st.integers(2, 8))
def test_micro_batches_of_virtual_stages(core, pp, count, group):
    import torch
    from megatron.core.pipeline_parallel import schedules
    from megatron.core.process_groups_config import ProcessGroupCollection

    config = core.transformer.TransformerConfig(
        num_layers=24, hidden_size=8, num_attention_heads=1, microbatch_group_size_per_vp_stage=group
    )
    ranks = SimpleNamespace(size=lambda: pp, rank=lambda: 0)
    groups = ProcessGroupCollection(**dict.fromkeys(("tp", "cp", "embd", "pos_embd", "pp", "dp_cp"), ranks))
    chunk = torch.nn.Identity()
    chunk.config, chunk.model_type = config, core.enums.ModelType.encoder_or_decoder
    with pytest.MonkeyPatch.context() as patch, pytest.raises((Passed, ValueError, RuntimeError)) as ending:
        patch.setattr(schedules, "get_pp_rank_microbatches", stop)
        patch.setattr(torch, "zeros", lambda *_, **__: None)
        schedules.forward_backward_pipelining_with_interleaving(
            forward_step_func=None,
            data_iterator=[None, None],
            model=[chunk, chunk],
            num_microbatches=count,
            seq_length=8,
            micro_batch_size=1,
            p2p_communicator=SimpleNamespace(pp_group=ranks, config=config),
            pg_collection=groups,
        )
    flags = {GPUS: pp, PP: pp, LAYERS: 24, MICRO: 1, GLOBAL: count, "num-virtual-stages-per-pipeline-rank": 2}
    flags["microbatch-group-size-per-virtual-pipeline-stage"] = group
    assert (ending.type is Passed) == (not errors(flags))


@pytest.mark.parametrize(
    ("flags", "of_lm", "of_deepspeed"),
    [
        ({GPUS: 2, TP: 4}, "does not divide the world size, 2", None),
        ({GPUS: 12, PP: 12, LAYERS: 70}, "does not divide the layers", None),
        ({GPUS: 2, PP: 2, LAYERS: 8, "num-layers-per-virtual-pipeline-stage": 2}, None, "3 stages or more"),
        ({GPUS: 8, MICRO: 4, GLOBAL: 256, "rampup-batch-size": "16 16 1_000"}, None, "global batch of 16"),
        ({GPUS: 2, "context-parallel-size": 2, "seq-length": 1022}, "multiple of 4", None),
    ],
)
def test_the_two_megatrons_differ(flags, of_lm, of_deepspeed):
    for expected, found in ((of_lm, errors(flags)), (of_deepspeed, errors(flags | {"deepspeed": True}))):
        assert expected in found[0] if expected else not found

"""What a Megatron job's flags rule out."""

from argparse import Namespace

import pytest

from dsbatch.integrations.megatron import features
from dsbatch.integrations.megatron.features import JobSettings, features_of
from tests.launched.harness import current_megatron

EXPERTS = {"num_moe_experts": 8, "moe_router_load_balancing_type": "none"}
OF_OTHER_VERSIONS = {"hybrid_context_parallel", "logits_save_dir", "logits_load_dir", "modelopt_enabled"}


def of(loss_kind="auto", **flags):
    return features_of(JobSettings(Namespace(**flags)), loss_kind)


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ({"fp8": "hybrid"}, "--fp8-format"),
        ({"fp4": "e2m1"}, "--fp4-format"),
        ({"cuda_graph_impl": "local"}, "--cuda-graph-impl"),
        ({"use_megatron_fsdp": True}, "--use-megatron-fsdp"),
    ],
)
def test_with_these_nothing_changes_whatever_the_loss_kind(flags, flag):
    found = of("approximate", **flags)
    assert found.is_fixed and found.keeps_recomputation and found.no_replay and flag in found.obstacle


@pytest.mark.parametrize(
    ("flags", "flag"),
    [
        ({"moe_router_load_balancing_type": "aux_loss", "moe_aux_loss_coeff": 0.01}, "aux_loss"),
        (
            {
                "moe_router_load_balancing_type": ["seq_aux_loss", "global_aux_loss"],
                "moe_aux_loss_coeff": [1, 1],
            },
            "global_aux_loss",
        ),
        ({"moe_router_load_balancing_type": "sinkhorn"}, "sinkhorn"),
        ({"moe_router_load_balancing_type": "of_a_later_version"}, "of_a_later_version"),
        ({"moe_expert_capacity_factor": 1.0}, "--moe-expert-capacity-factor"),
    ],
)
def test_a_gradient_that_depends_on_the_micro_batch_keeps_only_the_sizes(flags, flag):
    found = of(**EXPERTS | flags)
    assert flag in found.obstacle and not found.keeps_recomputation and not found.no_replay
    assert not of("approximate", **EXPERTS | flags).obstacle


@pytest.mark.parametrize("name", ["tp_comm_overlap", "sft", "use_varlen_dataset", "dynamic_context_parallel"])
def test_a_shape_that_is_fixed_at_start_up_stays_whatever_the_loss_kind(name):
    assert f"--{name.replace('_', '-')} " in of("approximate", **{name: True}).obstacle


def test_chunkwise_context_parallelism_keeps_its_sizes():
    assert "chunkwise" in of("approximate", linear_cp_mode="chunkwise", context_parallel_size=2).obstacle
    assert not of(linear_cp_mode="chunkwise", context_parallel_size=1).obstacle


def test_no_step_is_dropped_while_megatron_records_its_passes():
    metrics = of("approximate", tensor_metrics=["layer-param-l2:1", "global-output-logits-l2:10"])
    assert "--tensor-metrics" in metrics.obstacle and metrics.no_replay
    assert of(tensor_metrics=["layer-param-l2:1", "global-wgrad-l2:1"]) == of()
    trace = of("approximate", moe_routing_trace_path="traces")
    assert trace.obstacle and trace.no_replay and trace.keeps_recomputation
    assert of(qk_clip=True) == (False, None, False, "--qk-clip")


def test_megatrons_defaults_rule_out_nothing():
    defaults = {
        "cuda_graph_impl": "none",
        "moe_router_load_balancing_type": "aux_loss",
        "moe_aux_loss_coeff": 0,
    }
    assert of(**defaults) == of(**EXPERTS | defaults) == (False, None, False, None)


def test_megatron_has_each_setting_that_is_looked_for():
    """A misspelt name would never be found, and so would rule out nothing."""
    [folder] = current_megatron()
    source = " ".join(path.read_text() for path in folder.rglob("*.py")).replace("-", "_")
    tables = [value for name, value in vars(features).items() if name.isupper() and isinstance(value, tuple)]
    assert {name for table in tables for name in table if name not in source} <= OF_OTHER_VERSIONS

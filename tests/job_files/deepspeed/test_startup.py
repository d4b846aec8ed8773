"""The start-up rules, tested against DeepSpeed's own engine."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from dsbatch.job_files.deepspeed.checking import check
from dsbatch.job_files.deepspeed.startup import experts, parallelism, removed
from dsbatch.job_files.deepspeed.startup.launch import NEWEST, OLDEST, Launch, installed_release
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.offers import applied
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson

GPUS = 6
BASE = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam", "params": {"torch_adam": True}}}
NO_LAYERS = {"partition_config": {"use_default_specs": False, "layer_specs": []}}


def zero(stage, **keys):
    return {"zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **keys}}


def zenflow(**keys):
    return zero(3, zenflow=keys)


def autotp(size, **keys):
    return {"tensor_parallel": {"autotp_size": size, **NO_LAYERS, **keys}}


def autoep(size, **keys):
    return {"expert_parallel": {"enabled": True, "autoep_size": size, **keys}}


def mesh(data_parallel):
    return {"sequence_parallel_size": 2, "data_parallel_size": data_parallel}


def autosp(**keys):
    return {"sequence_parallel_size": 2, "compile": {"passes": ["autosp"], **keys}}


def pipeline(**keys):
    return {"pipeline": {"stages": 2, **keys}}


def scheduler(name, **params):
    return {"scheduler": {"type": name, "params": params}}


def sampling(name):
    return {"data_efficiency": {"data_sampling": {name: {"enabled": True}}}}


DEEPEP = {"comm_backend": "deepep", "comm_max_tokens_per_rank": 64}
# Each config, the level and a part of dsbatch's message, and a part of DeepSpeed's.
REFUSED = [
    (zero(3, zero_hpz_partition_size=4), "error", "4 does not divide 6 GPUs", "6 is not divisible by 4"),
    (zero(3, zero_quantized_gradients=True, reduce_scatter=False), "error", "needs reduce_sc", "all_to_all"),
    (zero(1, allgather_bucket_size=101), "error", "an even number", "allgather_bucket_size"),
    (zero(2) | {"prescale_gradients": True}, "error", "refuses prescale_gradients", "pre-scale"),
    (zero(3) | {"gradient_predivide_factor": 2}, "error", "refuses gradient_predivide", "predivide"),
    (zenflow(update_interval=0), "error", "whole number from 1", "at least 1"),
    (zenflow(update_interval="4"), "error", "no quotes", "is a string"),
    (zenflow(select_strategy="batch"), "error", "select_strategy must be", "select_strategy must be"),
    (zenflow(select_interval=2), "error", 'with select_strategy "auto"', "auto select strategy"),
    (zenflow(select_strategy="step"), "error", "needs a number", "must be a number"),
    (zenflow(select_strategy="step", select_interval=2, update_interval=4), "error", "below", "or equal"),
    (zero(3, zenflow={"offload": True}, overlap_comm=False), "error", "overlap_comm", "overlap_comm"),
    (zero(2, zenflow={}), "error", "offloaded to the CPU", "cpu offload"),
    (mesh(4), "error", "is not 6 GPUs", "Mesh should not be bigger"),
    (mesh(3) | autotp(2), "error", "device mesh", "parallel mesh"),
    (autotp(2, tp={"tp_size": 3}), "error", "not the autotp_size", "does not match"),
    (autosp(), "error", "needs compile.deepcompile", "requires DeepCompile"),
    (autosp(deepcompile=True) | zero(2), "error", "ZeRO stage 2", "ZeRO stage 2"),
    ({"hybrid_engine": {"max_out_tokens": 0}}, "error", "1 or more", "max_out_tokens"),
    (pipeline() | zero(2), "error", "cannot run on a pipeline", "incompatible with pipeline"),
    (pipeline() | {"managed_gradient_accumulation": False}, "error", "accumulation itself", "pipeline"),
    (pipeline(pipe_partitioned=1), "error", "true or false", "AssertionError"),
    (pipeline(activation_checkpoint_interval="2"), "error", "a whole number", "TypeError"),
    (pipeline() | {"wall_clock_breakdown": True}, "warning", "no steps_per_print", "NoneType"),
    (autoep(4), "error", "4 does not divide 6 GPUs", "must divide the stage size"),
    (autoep(0), "error", "whole number from 1", "autoep_size"),
    (autoep(1, expert_tensor_parallel_size=2), "error", "other than 1", "is reserved"),
    (autoep(2, num_expert_groups=2, num_limited_groups=3), "error", "is above", "must be <="),
    (autoep(2, num_expert_groups=0), "error", "whole number from 1", "must be >= 1"),
    (autoep(2, comm_backend="deepep"), "error", "needs comm_max_tokens", "comm_max_tokens_per_rank"),
    (autoep(2, comm_num_sm=0), "error", "comm_num_sm", "comm_num_sm"),
    (autoep(2, comm_qp_margin=-1), "error", "comm_qp_margin", "comm_qp_margin"),
    (autoep(2, deferred_dw_flush_period=0), "error", "whole number from 1", "positive integer"),
    (autoep(2, deferred_dw_rows_per_expert=8), "error", "period above 1", "sizes the staging"),
    (autoep(1, **DEEPEP, overlap_weight_grad=True), "error", "size above 1", "autoep_size > 1"),
    (autoep(1, **DEEPEP, skip_recompute_combine=True), "error", "size above 1", "autoep_size > 1"),
    (autoep(1, **DEEPEP, row_weighting_impl="fused"), "error", "size above 1", "autoep_size > 1"),
    (autoep(1) | autotp(2), "error", "with autoep_size 1", "autoep_size > 1"),
    (autoep(2, async_split_plan=True) | autotp(2), "error", "async_split_plan", "async_split_plan"),
    (autoep(2, deferred_dw_flush_period=2) | autotp(2), "error", "flush_period", "flush_period"),
    (autoep(2) | autotp(2) | {"compile": {"deepcompile": True}}, "error", "DeepCompile", "DeepCompile"),
    (autoep(2) | autotp(2) | zero(2, cpu_offload=True), "error", "optimizer offload", "optimizer offload"),
    (autoep(2) | autotp(2) | zero(3, cpu_offload_param=True), "error", "parameter off", "parameter off"),
    (scheduler("WarmupLR", warmup_num_steps=0), "warning", "warmup_num_steps is 0", "warmup_num_steps"),
    (scheduler("LRRangeTest", lr_range_test_step_size=0), "warning", "step_size is 0", "step_size"),
    (
        scheduler("OneCycle", cycle_min_lr=0.1, cycle_max_lr=1, cycle_first_step_size=0),
        *("warning", "cycle_first_step_size is 0", "cycle_first_step_size"),
    ),
    (sampling("dynamic_batching"), "error", "has no max_tokens", "max_tokens"),
    (sampling("curriculum_learning"), "error", "has no curriculum_metrics", "curriculum_metrics"),
]
ACCEPTED = [
    zero(3, zero_hpz_partition_size=3),
    zero(3, zero_hpz_partition_size=8),
    zero(2, zero_hpz_partition_size=4),
    zero(3, allgather_bucket_size=101),
    zero(1, allgather_bucket_size=101)
    | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    zero(1) | {"prescale_gradients": True},
    zero(2, reduce_scatter=False) | {"gradient_predivide_factor": 2},
    zero(2) | {"prescale_gradients": True, "gradient_allreduce_op": "sum"},
    zenflow(select_strategy="step", select_interval=4, update_interval=4),
    zenflow(select_strategy="epoch", select_interval=1, update_interval=4),
    mesh(3),
    {"data_parallel_size": 4},
    autotp(2, tp={"tp_size": 2}) | zero(3),
    autotp(2) | {"sequence_parallel_size": 2},
    autoep(3),
    autoep(4, enabled=False),
    autoep(2) | autotp(3),
    autoep(2) | autotp(2) | {"sequence_parallel_size": 2},
    autoep(2, deferred_dw_flush_period=2, deferred_dw_rows_per_expert=8),
    pipeline(activation_checkpoint_interval=0, pipe_partitioned=False) | zero(1),
    pipeline() | {"wall_clock_breakdown": True, "steps_per_print": 10},
    scheduler("WarmupLR", warmup_num_steps=1),
]


def findings_of(config, gpus=GPUS, **splits):
    return check(parse_hjson("ds.json", json.dumps(BASE | config)), Layout(gpus, **splits)).findings


@pytest.fixture(scope="module")
def refusals():
    """DeepSpeed's message for each config above, by its JSON; None if the engine takes a step."""
    if installed_release() < NEWEST:
        pytest.skip("the messages are those of the newest release")
    configs = [*(case[0] for case in REFUSED), *ACCEPTED]
    result = subprocess.run(
        [sys.executable, Path(__file__).with_name("engine_starts.py")],
        input=json.dumps([(GPUS, BASE | each) for each in configs]),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    return dict(zip(map(json.dumps, configs), json.loads(result.stdout.splitlines()[-1]), strict=True))


@pytest.mark.parametrize(("config", "level", "ours", "theirs"), REFUSED)
@pytest.mark.launches
def test_what_the_engine_refuses_is_reported(refusals, config, level, ours, theirs):
    assert theirs in (refusals[json.dumps(config)] or "")
    [finding] = [each for each in findings_of(config) if ours in each.cause]
    assert finding.level == level and "other errors" not in finding.fix
    for offer in finding.offers:
        changed, layout = applied(config, Layout(GPUS), offer)
        after = findings_of(changed, layout.gpus)
        assert not [each for each in after if each.level == "error" or each.cause == finding.cause]


@pytest.mark.parametrize("config", ACCEPTED)
@pytest.mark.launches
def test_what_the_engine_accepts_is_no_error(refusals, config):
    assert refusals[json.dumps(config)] is None
    assert not [each for each in findings_of(config) if each.level == "error"]


def nvme(section, **keys):
    return zero(3, **{section: {"device": "nvme", "nvme_path": "swap", **keys}})


RANDOM_LTD = {"enabled": True, "random_ltd_layer_num": 3, "random_ltd_layer_id": [1, 2]}


@pytest.mark.parametrize(
    ("config", "splits", "level", "message"),
    [
        (mesh(2), {}, "error", "Set data_parallel_size to 3, or delete data_parallel_size."),
        (autotp(4), {}, "error", "Use 4 or 8 GPUs, or set tensor_parallel.autotp_size to 3 or 2."),
        (autoep(2), {"pp": 2}, "error", "does not divide 3 GPUs per stage"),
        (autoep(2), {"tp": 2}, "error", "refuses an mpu with tensor parallelism"),
        (autoep(3) | autotp(3), {"pp": 2}, "error", "cannot run with a pipeline"),
        (autoep(2) | autotp(2), {"cp": 2}, "warning", "sets up sequence parallelism"),
        (autoep(2) | zero(3, zero_hpz_partition_size=2), {}, "warning", "if the model has MoE layers"),
        ({"hybrid_engine": {"enabled": True, "inference_tp_size": 4}}, {}, "warning", "does not divide 6"),
        (nvme("offload_optimizer", buffer_count=0), {}, "error", "buffer_count to 4"),
        (nvme("offload_optimizer", pipeline_read=True), {}, "warning", "buffer_count to 8"),
        (nvme("offload_param", buffer_size=0), {}, "warning", "first parameter that goes to NVMe"),
        (zenflow(update_interval=4) | {"gradient_accumulation_steps": 2}, {}, "warning", "ZenFlow replaces"),
        ({"data_efficiency": {"data_routing": {"random_ltd": RANDOM_LTD}}}, {}, "warning", "lists 2 layers"),
    ],
)
def test_what_shows_only_on_other_ranks_models_or_devices(config, splits, level, message):
    assert [each.level for each in findings_of(config, **splits) if message in each.message] == [level]


@pytest.mark.parametrize(
    ("levels", "steps"), [([8, 16], [5]), ([8, 16], [5, 9]), ([8], []), ([1, 2, 3], [5])]
)
def test_a_discrete_curriculum_gets_the_verdict_of_deepspeeds_scheduler(levels, steps):
    from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler

    metric = {"min_difficulty": 1, "max_difficulty": 16, "schedule_type": "fixed_discrete"}
    metric["schedule_config"] = {"difficulty": levels, "max_step": steps}
    section = {"curriculum_learning": {"enabled": True, "curriculum_metrics": {"length": metric}}}
    if findings_of({"data_efficiency": {"data_sampling": section}}):
        with pytest.raises(AssertionError):
            CurriculumScheduler(metric)
    else:
        assert CurriculumScheduler(metric).get_difficulty(99) == levels[-1]


@pytest.mark.parametrize(
    ("config", "rule", "levels"),
    [
        (autotp(2) | zero(3), parallelism.autotp_findings, (["error"], ["warning"], [])),
        (autosp(), parallelism.autosp_findings, (["warning"], ["warning"], ["error"])),
        (autoep(2, comm_num_sm=0), experts.expert_findings, (["warning"], ["warning"], ["error"])),
        (zero(3, mics_shard_size=4), removed.mics_findings, (["error"], ["error"], [])),
        (BASE | {"elasticity": {"enabled": True}}, removed.elasticity_findings, (["error"], ["error"], [])),
        ({"elasticity": {"enabled": True}}, removed.elasticity_findings, (["warning"], ["warning"], [])),
    ],
)
def test_a_rule_follows_the_installed_release(config, rule, levels):
    for release, expected in zip((OLDEST, (0, 20, 0), NEWEST), levels, strict=True):
        found = rule(Launch(config, GPUS, {"pp": 1, "tp": 1, "cp": 1}, release))
        assert [each.level for each in found if each.level != "note"] == expected

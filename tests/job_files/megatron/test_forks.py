"""The defaults, rules and spelling of ms-swift and slime."""

import pytest

from dsbatch.batch import Sizes
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.resizing import resize
from dsbatch.reports.verdict import verdict_as_dict
from tests.job_files.megatron.launches import checked, messages

SWIFT = "NPROC_PER_NODE=8 megatron sft --model some-org/model"
GRPO = "NPROC_PER_NODE=8 megatron rlhf --rlhf_type grpo --model some-org/model"
SLIME = """ray job submit --address=http://127.0.0.1:8265 \\
  --runtime-env-json='{"env_vars": {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}}' \\
  -- python3 train.py --actor-num-nodes 2 --actor-num-gpus-per-node 8 --colocate \\
  --num-layers 36 --rollout-batch-size 32 --n-samples-per-prompt 8"""


def resized(text, layout, **asked):
    return resize(MegatronFile(checked(text).job.source), ResizeRequest(layout, asked))


@pytest.mark.parametrize(
    ("text", "fork", "sizes"),
    [
        (SWIFT, "ms-swift", Sizes(1, 2, 8)),
        (f"NNODES=2 {SWIFT} --context_parallel_size 4 --micro-batch-size 2", "ms-swift", Sizes(2, 2, 4)),
        ("torchrun --nproc_per_node 4 swift/cli/_megatron/pt.py --model m", "ms-swift", Sizes(1, 4, 4)),
        (
            f"NPROC_PER_NODE=2 megatron export --tensor_model_parallel_size 2\n{SWIFT}",
            "ms-swift",
            Sizes(1, 2, 8),
        ),
        (f"{SLIME} --num-steps-per-rollout 2 --tensor-model-parallel-size 2", "slime", Sizes(1, 16, 8)),
        (f"{SLIME} --global-batch-size 64 --sglang-cuda-graph-bs 1 $(seq 8 8 64)", "slime", Sizes(1, 4, 16)),
        ("python train.py --rollout-batch-size 8", "slime", Sizes(1, 1, 8)),
    ],
)
def test_a_forks_defaults(text, fork, sizes):
    verdict = checked(text)
    assert (verdict_as_dict(verdict)["megatron"], verdict.sizes) == (fork, sizes)
    assert [each.message for each, _ in verdict.findings if each.level != "note"] == []


def test_what_comes_from_the_model_is_unknown():
    text = f"{SWIFT} --pipeline_model_parallel_size 2 --decoder_last_pipeline_num_layers 13"
    assert not messages(text) and "layers is unknown: it comes from the model" in messages(text, "note")[0]
    assert verdict_as_dict(checked(text))["values"]["--num-layers"]["state"] == "unknown"
    assert "layers is unknown" in resized(SWIFT, Layout(None, pp=2)).warnings[0]


def test_a_model_file_that_is_not_found_gives_no_error():
    text = f"source /models/moe.sh\n{SLIME} --expert-model-parallel-size 8 --colocate ${{MODEL_ARGS[@]}}"
    assert not messages(text) and "$MODEL_ARGS" in " ".join(messages(text, "warning"))


def test_an_unknown_wrapper_gets_no_defaults():
    text = "torchrun --nproc_per_node 8 own.py --tensor_model_parallel_size 2 --expert_model_parallel_size 8"
    verdict = checked(f"{text} --sequence_parallel true --micro_batch_size 1")
    assert (
        not verdict.errors
        and not verdict.sizes
        and verdict_as_dict(verdict)["values"]["--global-batch-size"]["state"] == "unknown"
    )


MOE = "--tensor_model_parallel_size 2 --expert_model_parallel_size 4"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{SWIFT} --micro_batch_size 4", "Set --micro_batch_size to 2"),
        (f"{SWIFT} {MOE} --sequence_parallel False", "Set --sequence_parallel to true"),
        (f"NPROC_PER_NODE=8 megatron export {MOE}", None),
        (f"{SWIFT} --virtual_pipeline_model_parallel_size 2", "--virtual_pipeline_model_parallel_size"),
        (f"{SWIFT} --decoder_first_pipeline_num_layers 4", "more than one pipeline stage"),
        (f"{SWIFT} --recompute_method uniform", "Selective recomputation takes no --recompute_method"),
        (f"{SWIFT} --recompute_method uniform --recompute_granularity none", None),
        (f"{SWIFT} --freeze_parameters_ratio 0.5 --pipeline_model_parallel_size 2", "pipeline parallelism"),
        (GRPO, "16, is not a multiple of --num_generations 8 × micro-batch 1 × 8 data-parallel ranks"),
        (f"{GRPO} --steps_per_generation 4", None),
        (f"{GRPO} --steps_per_generation 4 --generation_batch_size 128", "--generation_batch_size to 64"),
        (f"{GRPO} --steps_per_generation 4 --loss_type real", "whole groups of 8"),
        (f"{GRPO} --num_generations 2 --vllm_mode colocate --vllm_tensor_parallel_size 3", "world size, 8"),
        (f"{SLIME} --global-batch-size 256 --num-steps-per-rollout 2", "global batch of 128, not 256"),
        (f"{SLIME} --num-steps-per-rollout 32", "Global batch 8 cannot be split evenly over 16"),
        (f"{SLIME} --global-batch-size 512", "Set --rollout-batch-size to 64"),
        (f"{SLIME} --over-sampling-batch-size 16", "less than --rollout-batch-size 32"),
        (f"{SLIME} --use-dynamic-batch-size", "Add --max-tokens-per-gpu"),
        (f"{SLIME} --rollout-num-gpus-per-engine 32", "the rollout has 16"),
        (f"{SLIME} --rollout-num-gpus-per-engine 32 --rollout-num-gpus 32", None),
        (f"{SLIME} --rollout-num-gpus-per-engine 4 --sglang-ep-size 8", "rollout engine, 4"),
        (f"{SLIME} --actor-num-gpus-per-node 6 --context-parallel-size 3", "4096 by default"),
    ],
)
def test_a_forks_rules(text, expected):
    found = " ".join(messages(text))
    assert expected in found if expected else not found


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("megatron rlhf --use_ray true --config job.yaml", "ms-swift on Ray"),
        ("NPROC_PER_NODE=2 megatron sft job.yaml", "settings file"),
        (f"{SLIME} --train-backend fsdp", "other than Megatron"),
        (f"{SLIME} --megatron-config-path roles.yaml", "--megatron-config-path"),
        ("torchrun pretrain_mimo.py --micro-batch-size 1 --llm-tp 2", "its own ranks with --llm-tp"),
        (f"{SLIME}\n{SWIFT}", "several of Megatron's forks"),
    ],
)
def test_what_cannot_be_judged_is_refused(text, named):
    with pytest.raises(UnreadableError, match=named):
        checked(text)


def test_generate_writes_the_forks_spelling_and_leaves_its_defaults_out():
    assert resized(SWIFT, Layout(4)).job.source.text == SWIFT.replace("=8", "=4")
    made = resized(SWIFT, Layout(None, tp=2), micro_batch=4)
    assert made.sizes == Sizes(4, 1, 4)
    assert made.job.source.text.endswith(
        "sft --micro_batch_size 4 --tensor_model_parallel_size 2 --model some-org/model"
    )


def test_a_switch_of_ms_swift_is_written_as_true_or_false():
    settings = {"sequence-parallel": False, "use-distributed-optimizer": False, "overlap-grad-reduce": True}
    edited, _ = MegatronFile(checked(f"{SWIFT} --sequence_parallel true").job.source).edited(
        ResizeRequest(Layout(8)), Sizes(1, 2, 8), settings
    )
    for words in ("--sequence_parallel false", "--use_distributed_optimizer false", "_grad_reduce true"):
        assert words in edited.source.text


def test_generate_lowers_the_micro_batch_to_keep_whole_groups_of_prompts():
    text = f"{GRPO} --global_batch_size 128 --micro_batch_size 4".replace("=8", "=4")
    assert resized(text, Layout(8)).job.source.text == text.replace("=4", "=8").replace("size 4", "size 2")


def test_generate_keeps_a_global_batch_that_slime_derives():
    text = f"{SLIME} --num-steps-per-rollout 2"
    made = resized(text, Layout(8))
    assert made.job.source.text == text.replace("nodes 2", "nodes 1") and made.sizes.global_batch == 128
    assert "Ray cluster" in made.warnings[-1]
    with pytest.raises(DsbatchError, match="Set --num-steps-per-rollout to 4"):
        resized(text, Layout(None), global_batch=64)


def test_generate_keeps_the_global_batch_that_slime_takes_from_the_world_size():
    assert checked(resized(SLIME, Layout(8)).job.source.text).sizes == Sizes(1, 2, 8)

import json

import pytest

from tests.job_files.tools.jobs import AXOLOTL, FLAGS, LLAMA_FACTORY, SIZES, TRL, errors, verdict

AXOLOTL_SIZES = AXOLOTL + "micro_batch_size: 2\ngradient_accumulation_steps: 4\n"
NEOX = "pipe_parallel_size: 2\ntrain_micro_batch_size_per_gpu: 2\ngradient_accumulation_steps: 8\n"
OPENRLHF = "deepspeed --num_gpus 8 --module openrlhf.cli.train_sft"


@pytest.mark.parametrize(
    ("text", "gpus", "sizes"),
    [
        (LLAMA_FACTORY, 2, (8, 1, 2)),
        (LLAMA_FACTORY + SIZES + "ray_num_workers: 4", None, (2, 4, 4)),
        (LLAMA_FACTORY + SIZES + "deepspeed: {tensor_parallel: {autotp_size: 2}}", 8, (2, 4, 4)),
        (AXOLOTL_SIZES + "tensor_parallel_size: 2\nsequence_parallel_degree: 2", 8, (2, 4, 2)),
        (NEOX + "model_parallel_size: 2", 8, (2, 8, 2)),
        (f"deepspeed --include localhost:0,1,2 train.py {FLAGS}", None, (2, 4, 3)),
        (f"torchrun --nnodes 2 --nproc-per-node 4 train.py {FLAGS}", None, (2, 4, 8)),
        (f"accelerate launch --num_processes 6 train.py {FLAGS}", None, (2, 4, 6)),
        (
            f"#SBATCH --nodes=2\nsrun torchrun --nnodes $SLURM_NNODES --nproc_per_node 4 a.py {FLAGS}",
            None,
            (2, 4, 8),
        ),
        (f"CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train --stage sft {FLAGS}", None, (2, 4, 2)),
        ("swift sft --model m", None, (1, 16, 1)),
        ("NPROC_PER_NODE=3 swift sft --model m --per_device_train_batch_size 2", None, (2, 3, 3)),
        (f"NPROC_PER_NODE=8 swift sft --sequence_parallel_size 4 --deepspeed zero3 {FLAGS}", None, (2, 4, 2)),
        (f"{OPENRLHF} --train_batch_size 64 --micro_train_batch_size 2 --ring_attn_size 2", None, (2, 8, 4)),
        (f"{OPENRLHF} --train.batch_size 64 --train.micro_batch_size 2", None, (2, 4, 8)),
    ],
)
def test_the_sizes_are_counted_as_the_tool_counts_them(text, gpus, sizes):
    found = verdict(text, gpus)
    assert not found.errors
    assert (found.sizes.micro_batch, found.sizes.accumulation, found.sizes.data_parallel) == sizes


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LLAMA_FACTORY + 'per_device_train_batch_size: "2"', "needs a number"),
        (TRL + "per_device_train_batch_size: 0.5", "Give a whole number"),
        (TRL + SIZES + "deepspeed: {gradient_accumulation_steps: 2}", "says gradient_accumulation_steps 2"),
        (
            TRL + SIZES + "learning_rate: 1e-4\ndeepspeed: {optimizer: {params: {lr: 0.1}}}",
            "learning_rate 0.0001",
        ),
        (TRL + SIZES + "bf16: true\ndeepspeed: {bf16: {enabled: false}}", "bf16.enabled false"),
        (TRL + SIZES + "deepspeed: {zero_optimization: {stage: 7}}", "stage"),
        (
            TRL + SIZES + "num_generations: 8\neval_strategy: steps\nnum_generations_eval: 3",
            "evaluation batch",
        ),
        (
            TRL
            + SIZES
            + "num_generations: 8\nuse_vllm: true\nvllm_mode: colocate\nvllm_tensor_parallel_size: 3",
            "not divide the world",
        ),
        (AXOLOTL_SIZES + "context_parallel_size: 3", "does not divide the world size"),
        (AXOLOTL_SIZES + "context_parallel_size: 2\nsample_packing: true", "needs micro_batch_size 1"),
        (AXOLOTL_SIZES + "fsdp_config: {a: 1}\ndp_shard_size: 16", "does not fit 8 ranks"),
        (AXOLOTL_SIZES + "rl: grpo\ntrl: {num_generations: 4}", "a group for each rank"),
        (AXOLOTL_SIZES + "batch_size: 8", "refuses batch_size"),
        (NEOX + "zero_optimization: {stage: 2}", "pipeline engine"),
        (NEOX + "model_parallel_size: 4\nnum_attention_heads: 6", "not divide num_attention_heads"),
        (NEOX + "train_batch_size: 100", "100"),
        (f"{OPENRLHF} --train_batch_size 100", "100"),
        ("NPROC_PER_NODE=8 CUDA_VISIBLE_DEVICES=0,1,2,3 swift sft --model m", "a multiple of that"),
        (
            "NPROC_PER_NODE=2 CUDA_VISIBLE_DEVICES=0,1,2,3 swift sft --deepspeed zero2",
            "as many under DeepSpeed",
        ),
    ],
)
def test_an_error(text, message):
    (error,) = errors(text, 8)
    assert message in error


def test_a_script_is_followed_through_its_yaml_and_accelerate_to_the_deepspeed_config(write):
    write(TRL + SIZES, "sft.yaml")
    write(
        "distributed_type: DEEPSPEED\nnum_processes: 4\ndeepspeed_config: {deepspeed_config_file: ds.json}",
        "a.yaml",
    )
    write({"gradient_accumulation_steps": "auto", "train_batch_size": 32}, "ds.json")
    launch = "accelerate launch --config_file a.yaml sft.py --config sft.yaml"
    assert verdict(launch).sizes.global_batch == 32
    assert not errors(launch)
    ((finding, mark),) = verdict(f"{launch} --gradient_accumulation_steps 8").errors
    assert (mark.file, mark.line) == ("ds.json", 3)
    assert "job gives 64" in finding.message


def test_llama_factorys_overrides_count(write):
    write(LLAMA_FACTORY + SIZES, "sft.yaml")
    assert verdict("llamafactory-cli train sft.yaml gradient_accumulation_steps=3", 1).sizes.accumulation == 3


def test_a_config_that_the_script_writes_is_checked():
    config = json.dumps({"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": "auto"})
    (error,) = errors(f"cat > ds.json <<EOF\n{config}\nEOF\ndeepspeed a.py --deepspeed ds.json {FLAGS}", 2)
    assert "train_micro_batch_size_per_gpu 4" in error


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (TRL + SIZES + "deepspeed: absent.json", "absent.json was not found"),
        (TRL + SIZES + "per_device_train_batch_size: 4", "the last one counts"),
        (TRL + SIZES + "fp16: true\ndeepspeed: {fp16: {enabled: auto}}", "barely learns"),
        ("deepspeed a.py --per_device_train_batch_size $B", "Give --env B=VALUE"),
        ("llamafactory-cli train absent.yaml", "absent.yaml was not found"),
        ("pipe_parallel_size: 1", "batch sizes are unknown"),
    ],
)
def test_a_warning(text, warning):
    found = verdict(text, 8)
    assert not found.errors
    assert any(warning in each.message for each, _ in found.findings if each.level == "warning")


def test_a_bf16_job_gets_no_note_about_fp16():
    config = "{fp16: {enabled: auto}, gradient_accumulation_steps: auto}"
    assert not verdict(f"{TRL}{SIZES}bf16: true\ndeepspeed: {config}", 8).findings

import pytest

from dsbatch.errors import UnreadableError
from dsbatch.job_files.syntax.document import Document
from tests.job_files.tools.jobs import AXOLOTL, FLAGS, LLAMA_FACTORY, SIZES, TRL, job

TRAINER = "the Hugging Face Trainer"


@pytest.mark.parametrize(
    ("text", "tool"),
    [
        (LLAMA_FACTORY + SIZES, "LLaMA-Factory"),
        (AXOLOTL + "micro_batch_size: 1", "axolotl"),
        (TRL + SIZES, TRAINER),
        ("model: m\ntuner_type: lora\n" + SIZES, "ms-swift"),
        (
            "pipe-parallel-size: 1\ntrain_micro_batch_size_per_gpu: 4\nzero_optimization: {stage: 1}",
            "GPT-NeoX",
        ),
        (f"deepspeed train.py {FLAGS}", TRAINER),
        ("torchrun train.py --model_name_or_path m --output_dir out --do_train", TRAINER),
        ("swift sft --model m", "ms-swift"),
        ("torchrun swift/cli/sft.py --model m", "ms-swift"),
        ("llamafactory-cli train --model_name_or_path m --stage sft", "LLaMA-Factory"),
        ("deepspeed --module openrlhf.cli.train_sft --train_batch_size 64", "OpenRLHF"),
    ],
)
def test_a_tool_is_recognised(text, tool):
    assert job(text).tool.name == tool


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("{}", "a.json"),
        ('{"train_batch_size": 8}', "a.json"),
        ('{"train_batch_sise": 8}', "a.json"),
        ('{"train_micro_batch_size_per_gpu": 8, "per_device_train_batch_size": 8, "a": 1}', "a.json"),
        ("train_batch_size: 8\nfp16: {enabled: true}\nmine: 1\nyours: 2", "a.yaml"),
    ],
)
def test_a_deepspeed_config_is_no_tools_job(text, name):
    assert isinstance(job(text, name), Document)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("services: {web: {image: a}}", "no kind that dsbatch knows"),
        ('{"hidden_size": 8, "model_type": "llama"}', "no kind that dsbatch knows"),
        ("train_batch_size: 8\nepochs: 1\nlr: 0.1", "no kind that dsbatch knows"),
        ("distributed_type: FSDP\nnum_processes: 8", "without DeepSpeed"),
        ("model_name_or_path: m\ntemplate: qwen\nexport_dir: out", "inference or export"),
        (LLAMA_FACTORY + "tensor_model_parallel_size: 2", "Megatron backend"),
        (TRL + SIZES + "sequence_parallel_size: 2", "sequence_parallel_size, which dsbatch does not know"),
        (TRL + SIZES + "global_batch_size: 64", "global_batch_size, which dsbatch does not know"),
        (TRL + SIZES + "deepspeed: {sequence_parallel_size: 2}", "only in its DeepSpeed config"),
        (AXOLOTL + "micro_batch_size: 1\nbatch_size: 4", "differs between axolotl's releases"),
        ("model: m\ntuner_type: lora\nENV: {NPROC_PER_NODE: 4}", "under ENV"),
        ("python -m openrlhf.cli.train_ppo_ray --train_batch_size 64", "on Ray"),
        ("swift infer --model m", "launches no job"),
        (f"swift sft --model m\nllamafactory-cli train {FLAGS}", "several tools"),
    ],
)
def test_what_is_not_understood_is_refused_by_name(text, cause):
    with pytest.raises(UnreadableError, match=cause):
        job(text)

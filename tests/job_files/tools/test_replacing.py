"""`generate -o` replaces a file only if that loses nothing but sizes."""

from pathlib import Path

import pytest

from dsbatch.errors import UnreadableError
from dsbatch.job_files.recognition import open_job
from dsbatch.job_files.replacing import check_replaceable
from tests.job_files.tools.jobs import FLAGS, LLAMA_FACTORY, SIZES, after, before

SCRIPT = f"deepspeed --num_gpus 8 a.py {FLAGS}"
MEGATRON = "torchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size 1"


def replace(name, text):
    """«old→new» marks what differs between the existing file and the output."""
    Path(name).write_text(after(text))
    opened = open_job(name, {})
    Path(name).write_text(before(text))
    check_replaceable(Path(name), getattr(opened, "source", opened))


@pytest.mark.parametrize(
    ("name", "text", "lost"),
    [
        ("a.json", '{«"bf16": {"enabled": true}, →»"train_batch_size": 8}', "bf16.enabled"),
        ("a.json", '{"gradient_clipping": «0.5→1.0», "train_batch_size": 8}', "gradient_clipping"),
        ("a.json", '{«"pipeline": {"stages": 2}, →»"train_batch_size": 8}', "pipeline.stages"),
        ("a.yaml", f"{LLAMA_FACTORY}{SIZES}«lora_rank: 8→»", "lora_rank"),
        ("a.sh", f"{SCRIPT}« --bf16→»", "--bf16"),
        ("a.sh", f"LR=«1e-4→2e-5»\n{SCRIPT} --learning_rate $LR", "--learning_rate"),
        ("a.sh", f"«python prep.py\n→»{SCRIPT}", "prep.py"),
        ("a.sh", f"«source env.sh\n→»{SCRIPT}", "source env.sh"),
        ("a.sh", f"«export NCCL_IB_DISABLE=1\n→»{SCRIPT}", "NCCL_IB_DISABLE"),
        ("a.sh", f"#SBATCH --time=«20→10»\n{SCRIPT}", "--time=20"),
        ("a.sh", f"{MEGATRON} --num-layers «24→12»", "--num-layers"),
        ("a.json", '«Notes of mine→{"train_batch_size": 8}»', "not a config"),
        ("a.sh", f"«echo mine→{SCRIPT}»", "not a script"),
    ],
)
def test_a_file_with_more_than_the_output_is_kept(name, text, lost):
    with pytest.raises(UnreadableError, match=f"{lost}.* --base {name}"):
        replace(name, text)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.json", '«→{"train_batch_size": 8}»'),
        (
            "a.json",
            '{«"gradient_accumulation_steps": 2→"bf16": {"enabled": true}», "train_batch_size": «8→4»}',
        ),
        ("a.yaml", f"{LLAMA_FACTORY}per_device_train_batch_size: «2→4»\nray_num_workers: «8→4»"),
        ("a.sh", f"#SBATCH -N «2→1»\nN=«8→4»\ndeepspeed --num_gpus $N a.py {FLAGS}«0→ --bf16»"),
        (
            "a.sh",
            f"G=«$((2 * 32))→128»\n{MEGATRON} \\\n«--context-parallel-size 2 \\\n→»--global-batch-size $G",
        ),
    ],
)
def test_an_earlier_output_is_replaced(name, text):
    replace(name, text)

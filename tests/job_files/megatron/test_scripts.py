import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.job_file import ResizeRequest, check
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.resizing import resize

RUN = "torchrun --nproc_per_node 8 pretrain_gpt.py"
SIZES = "--micro-batch-size $M --global-batch-size $G"
WITH_JSON = f"""M=«4»
cat <<EOT > ds.json
{{"train_batch_size": «64», "train_micro_batch_size_per_gpu": $M, "gradient_accumulation_steps": 2}}
EOT
{RUN} --micro-batch-size $M --global-batch-size «64» --deepspeed --deepspeed_config=ds.json
"""


def script(text, **environment):
    return parse_script("run.sh", text.translate(dict.fromkeys(map(ord, "«»"))), environment)


def findings(text, level, **environment):
    verdict = check(MegatronFile(script(text, **environment)), Layout(None))
    return [(mark.line, each.message) for each, mark in verdict.findings if each.level == level]


def resized(text, layout=None, **asked):
    return resize(MegatronFile(script(text)), ResizeRequest(layout or Layout(None), asked)).job.source.text


@pytest.mark.parametrize(
    "text",
    [
        f"#M=4\nM=«4» # 4 fits\nG='«64»'\n{RUN} {SIZES} --seed 4",
        f'M=${{M:-"«4»"}}; G=${{G:-«64»}}\n{RUN} {SIZES}',
        f'A=(\n#--micro-batch-size 4\n"--micro-batch-size=«4»" --global-batch-size «64»)\n{RUN} ${{A[@]}}',
        f"{RUN} --micro-batch-size 4 --global-batch-size «64» --micro-batch-size «4»",
        f"D=0\nif [ $D = 1 ]; then M=4; G=64; else M=«4»; G=«64»; fi\n{RUN} {SIZES}",
        f"if [ -f x ]; then M=«4»; else M=«4»; fi; G=«64»\n{RUN} {SIZES}",
        f"M=«4»; G=$((M * 16))\n{RUN} {SIZES}",
        f"# größe\r\nM=«4»\r\nG=«64»\r\n{RUN} {SIZES}\r\n",
        "NPROC_PER_NODE=8 \\\nmegatron sft \\\n  --micro_batch_size «4» \\\n  --global_batch_size «64»",
        WITH_JSON,
    ],
)
def test_an_edit_changes_the_marked_values_and_no_other_byte(text):
    assert resized(text, micro_batch=8, global_batch=128) == text.replace("«4»", "8").replace("«64»", "128")


def test_a_global_batch_that_follows_the_micro_batch_stays():
    counted = f"M=4; GAS=2; G=$((M * GAS * 8))\n{RUN} {SIZES}"
    assert resized(counted, micro_batch=2) == counted.replace("M=4; GAS=2", "M=2; GAS=4")
    assert resized(f"M=4; G=$((M * 16))\n{RUN} {SIZES}", micro_batch=2).startswith("M=2; G=64\n")


def test_a_missing_flag_is_added_and_a_dead_variable_is_left():
    text = f"PP=1\nA=(\n  # --pipeline-model-parallel-size $PP\n  --micro-batch-size 4\n)\n{RUN} ${{A[@]}}"
    flags = "--pipeline-model-parallel-size 2\n  --global-batch-size 32\n  --micro-batch-size"
    assert resized(text, Layout(None, pp=2)) == text.replace("--micro-batch-size", flags)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"M=$1; G=64\n{RUN} {SIZES}", "--env 1=VALUE"),
        (f"M=4; G=64\n{RUN} {SIZES} --num-layers $M", "--num-layers is derived from"),
    ],
)
def test_an_edit_that_cannot_be_made(text, cause):
    with pytest.raises(DsbatchError, match=cause):
        resized(text, micro_batch=2)


def test_case_10_script_and_file_disagree():
    text = WITH_JSON.replace("size «64»", "size 1024")
    [(line, message)] = findings(text, "error")
    assert line == 3 and "train_batch_size 64" in message and "1024" in message
    fixed = resized(text, global_batch=256)
    assert fixed.count("256") == 2 and '_steps": 8' in fixed and not findings(fixed, "error")


@pytest.mark.parametrize(
    ("launch", "gpus"),
    [
        ("N=2; torchrun --nnodes=$N --nproc-per-node 4", 8),
        ("deepspeed --num_nodes 3 --num_gpus 2", 6),
        ("deepspeed --include a:0,1@b:0", 3),
        ("mpirun -np 12 python", 12),
        (
            "#SBATCH --nodes=4\n#SBATCH --gres=gpu:8\nsrun torchrun --nnodes $SLURM_NNODES "
            "--nproc_per_node 8",
            32,
        ),
        ("#SBATCH -N 2\n#SBATCH --ntasks-per-node=4\nsrun python", 8),
        ("deepspeed", None),
        ("torchrun --nnodes $NODES --nproc_per_node 8", None),
    ],
)
def test_the_number_of_gpus(launch, gpus):
    found = script(f"{launch} pretrain_gpt.py --micro-batch-size 1").arguments.values["gpus"]
    assert found == (gpus and (str(gpus),))


def test_an_unknown_value_is_named_and_can_be_supplied():
    text = f"M=4\nif [ $SIZE = big ]; then G=100; else G=64; fi\n{RUN} {SIZES}"
    assert not findings(text, "error") and not findings(text, "error", SIZE="small")
    assert any(line == 2 and "--env SIZE=" in message for line, message in findings(text, "warning"))
    assert "Global batch 100" in findings(text, "error", SIZE="big")[0][1]


def test_flags_that_save_time_or_memory():
    text = f"CUDA_DEVICE_MAX_CONNECTIONS=1 {RUN} --micro-batch-size 1 --tensor-model-parallel-size 2"
    flags = ["--overlap-grad-reduce", "--sequence-parallel", "--use-distributed-optimizer"]
    assert sorted(message.split()[0] for _, message in findings(text, "warning")) == flags
    assert not findings(" ".join([text, *flags]), "warning")


def test_flags_lost_to_a_missing_backslash():
    [(line, message)] = findings(f"{RUN} --micro-batch-size 1\n  --global-batch-size 8", "error")
    assert line == 2 and "backslash" in message

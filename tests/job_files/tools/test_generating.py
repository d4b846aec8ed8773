import pytest

from dsbatch.errors import DsbatchError
from tests.job_files.tools.jobs import AXOLOTL, FLAGS, LLAMA_FACTORY, SIZES, TRL, after, resized

MICRO, STEPS = "per_device_train_batch_size", "gradient_accumulation_steps"


@pytest.mark.parametrize(
    "text",
    [
        f"{LLAMA_FACTORY}{MICRO}: 2  # 4 is too large\r\n{STEPS}:   «4→8»\r\n",
        f"{LLAMA_FACTORY}{STEPS}: «4→8»\nray_num_workers: «8→4»\n",
        f"{AXOLOTL}micro_batch_size: 1\n{STEPS}: «2→4»\ncontext_parallel_size: 2\n",
        f"{AXOLOTL}micro_batch_size: 1\n{STEPS}: «2→4»\nfsdp_config: {{a: 1}}\ndp_shard_size: «8→4»\n",
        f"{TRL}{MICRO}: 2\n{STEPS}: «4→8»\nnum_generations: 8\nsteps_per_generation: «8→16»\n",
        f"{TRL}{MICRO}: 2\n{STEPS}: «4→8»\ndeepspeed:\n  {STEPS}: «4→8»\n  train_batch_size: auto\n",
        f'{{"pipe-parallel-size": 2, "train_micro_batch_size_per_gpu": 4, "{STEPS}": «8→16»}}',
        f"deepspeed --num_gpus «8→4» a.py --{MICRO} 2 --{STEPS} «4→8»",
        f"deepspeed --num_gpus «8→4» a.py «→--{STEPS} 2 »--{MICRO} 2",
        f"N=«8→4»\ntorchrun --nproc_per_node $N a.py --{MICRO} 2 --{STEPS} $((16 / N))",
        f"NPROC_PER_NODE=«8→4» CUDA_VISIBLE_DEVICES=0,1,2,3«,4,5,6,7→» swift sft --{STEPS} «1→2»",
        "NPROC_PER_NODE=«8→4» swift sft --model m",
        "deepspeed --num_gpus «8→4» --module openrlhf.cli.train_sft --train_batch_size 64",
        f'A=«4→8»\ncat > ds.json <<EOF\n{{"{STEPS}": $A, "train_batch_size": 64}}\nEOF\n'
        f"deepspeed --num_gpus «8→4» a.py --deepspeed ds.json --{MICRO} 2 --{STEPS} $A",
    ],
)
def test_half_the_gpus_keep_the_global_batch_and_every_other_byte(text):
    made = resized(text, 4, from_gpus=8)
    assert made.job.source.text == after(text)
    assert made.sizes.global_batch == made.before["global_batch"]


def test_the_micro_batch_shrinks_once_the_accumulation_cannot():
    text = f"{TRL}{MICRO}: «4→2»\n{STEPS}: «2→1»\n"
    assert resized(text, 32, from_gpus=8).job.source.text == after(text)


@pytest.mark.parametrize(
    ("text", "gpus", "from_gpus", "message"),
    [
        (TRL + SIZES, 4, None, "--from-gpus"),
        (TRL + SIZES, 3, 8, "Nearest that work"),
        (TRL + SIZES + "deepspeed: ds.json", 4, 8, "ds.json:2: The DeepSpeed config says"),
        (f"deepspeed --num_gpus 8 a.py --{MICRO} $B", 4, None, "--env B=VALUE"),
        (
            "NPROC_PER_NODE=8 llamafactory-cli train sft.yaml",
            4,
            None,
            "Run: dsbatch generate --base sft.yaml",
        ),
        ("llamafactory-cli train absent.yaml", 4, 8, "settings file was not read"),
        (f"NPROC_PER_NODE=8 swift sft --sequence_parallel_size 8 {FLAGS}", 4, None, "One model replica"),
    ],
)
def test_nothing_is_written(write, text, gpus, from_gpus, message):
    write({STEPS: 4, "train_batch_size": "auto"}, "ds.json")
    write(LLAMA_FACTORY + SIZES, "sft.yaml")
    with pytest.raises(DsbatchError, match=message):
        resized(text, gpus, from_gpus)


@pytest.mark.parametrize(
    ("text", "place"),
    [
        (f"accelerate launch --config_file a.yaml a.py {FLAGS}", "a.yaml:2"),
        (f"{TRL}{SIZES}accelerate_config: a.yaml", "a.yaml:2"),
        (f"{TRL}{SIZES}accelerate_config: zero2", "job.yaml:5"),
        (f"deepspeed --hostfile hosts a.py {FLAGS}", "hosts"),
        (f"source gpus.sh\ntorchrun --nproc_per_node $N a.py {FLAGS}", "gpus.sh:1"),
    ],
)
def test_a_world_size_in_another_file_must_be_changed_first(write, text, place):
    def write_files(gpus):
        write(f"distributed_type: MULTI_GPU\nnum_processes: {gpus}", "a.yaml")
        write(f"a slots={gpus}", "hosts")
        write(f"N={gpus}", "gpus.sh")

    write_files(8)
    with pytest.raises(DsbatchError, match=f"{place}.* launches 8 ranks.* --from-gpus 8"):
        resized(text, 4, from_gpus=8)
    write_files(4)
    made = resized(text.replace("zero2", "a.yaml"), 4, from_gpus=8)
    assert (made.sizes.global_batch, made.sizes.accumulation) == (64, 8)


def test_more_ranks_than_the_launcher_can_be_given_are_refused():
    with pytest.raises(DsbatchError, match="launches 8 ranks"):
        resized(f"torchrun --nproc_per_node 8 a.py {FLAGS}", 32)


@pytest.mark.parametrize(
    "reference", [f"${{{STEPS}}}", f"${{.{STEPS}}}", f"\"${{eval:'2 * ${{{STEPS}}}'}}\""]
)
def test_a_key_that_another_interpolates_is_not_changed(write, reference):
    text = f"{LLAMA_FACTORY}{SIZES}save_steps: {reference}\n"
    write(text, "sft.yaml")
    for job in (text, f"NPROC_PER_NODE=8 llamafactory-cli train sft.yaml {STEPS}=4"):
        with pytest.raises(DsbatchError, match=f"yaml:5: save_steps is derived from {STEPS}"):
            resized(job, 4, from_gpus=8)

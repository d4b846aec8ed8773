"""An edit of a script changes the sizes and nothing else, as bash itself runs it."""

import re
import subprocess
from pathlib import Path

import pytest

from dsbatch.batch import Sizes
from dsbatch.errors import DsbatchError
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.script import parse_script
from dsbatch.job_files.megatron.script_file import MegatronFile
from dsbatch.job_files.resizing import resize
from tests.job_files.tools.jobs import resized

LAUNCH = "deepspeed --num_gpus $N a.py --per_device_train_batch_size 4 --gradient_accumulation_steps $GA"
STUBS = "".join(f'{name}() {{ echo {name} "$@"; }}\n' for name in ("deepspeed", "python", "srun"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_bash(text):
    Path("stubbed.sh").write_text(STUBS + text)
    return subprocess.run(["bash", "stubbed.sh"], capture_output=True, text=True, check=True).stdout


@pytest.mark.parametrize(
    ("rest", "subject"),
    [
        (f"{LAUNCH} --lora_r $N", "--lora_r"),
        (f"{LAUNCH} --lora_alpha=$((2 * N))", "--lora_alpha"),
        (f"{LAUNCH} --num_train_epochs $GA", "--num_train_epochs"),
        (f"{LAUNCH} --num_proc $N", "--num_proc"),
        (f"{LAUNCH} -n $N", "-n"),
        (f"{LAUNCH} --output_dir out/ga$GA", "--output_dir"),
        (f"{LAUNCH} --data $HOME/shards-$N", "--data"),
        (f"{LAUNCH} --layers 1 $GA", "an argument"),
        (LAUNCH.replace("a.py", "a.py $N"), "an argument"),
        (f'{LAUNCH} --peft "{{\\"r\\": $N}}"', "an argument"),
        (f'if [ -f x ]; then MORE="--lora_r $N"; fi\n{LAUNCH} $MORE', "--lora_r"),
        (f"[ $N -gt 4 ] && MORE=--bf16\n{LAUNCH} $MORE", "an argument"),
        (f"python prep.py --shards $GA\n{LAUNCH}", "--shards of prep.py"),
        (f"{LAUNCH}\npython eval.py --gradient_accumulation_steps $GA", "steps of eval.py"),
        (f"{LAUNCH}\ndeepspeed --num_gpus $N other.py", "--num_gpus of other.py"),
        (f"for ((i = 0; i < 2; i++)); do python prep.py $N; done\n{LAUNCH}", "prep.py"),
        (f"export LORA_R=$N\n{LAUNCH}", "$LORA_R"),
        (f"SEED=$GA {LAUNCH}", "$SEED"),
        (f'echo "r: $N" > lora.yaml\n{LAUNCH}', "r of lora.yaml"),
        (f'sed -i "s/r: .*/r: $N/" lora.yaml\n{LAUNCH}', "sed"),
        (f"python - <<EOF\nshard($GA)\nEOF\n{LAUNCH}", "the input of python"),
        (f'LR=$(echo "$N * 0.1" | bc)\n{LAUNCH} --learning_rate $LR', "the input of bc"),
        (
            f'cat > ds.json <<EOF\n{{"train_batch_size": "auto", "gradient_accumulation_steps": $GA, '
            f'"steps_per_print": $GA}}\nEOF\n{LAUNCH} --deepspeed ds.json',
            "steps_per_print of ds.json",
        ),
    ],
)
def test_another_use_of_an_edited_variable_is_refused(rest, subject):
    with pytest.raises(DsbatchError, match=f"{re.escape(subject)} is derived from a size"):
        resized(f"N=8\nGA=6\n{rest}\n", 4)


@pytest.mark.parametrize(
    "rest",
    [
        f"{LAUNCH} --lora_r 8 --seed 6",
        f"{LAUNCH} --max_steps $((4800 / (N * GA)))",
        f"python prep.py --samples $((N * GA))\n{LAUNCH}",
        f"export N GA WORLD_SIZE=$N OMP_NUM_THREADS=$((64 / N))\n{LAUNCH}",
        f"export CUDA_VISIBLE_DEVICES=$(seq -s, 0 $((N - 1)))\n{LAUNCH}",
        f'echo "$N GPUs" > run.log; mkdir -p logs/$N\n{LAUNCH} | tee logs/$N/ga$GA.txt',
    ],
)
def test_bash_sees_a_change_in_the_sizes_alone(rest):
    text = f"N=8\nGA=6\n{rest}\n"
    expected = in_bash(text).replace("--num_gpus 8", "--num_gpus 4").replace("ion_steps 6", "ion_steps 12")
    assert in_bash(resized(text, 4).job.source.text) == expected


def test_a_runs_label_follows_its_sizes():
    made = resized(f"N=8\nGA=6\n{LAUNCH} --run_name ga$GA", 4)
    assert in_bash(made.job.source.text).endswith("steps 12 --run_name ga12\n")
    assert "--run_name" in made.warnings[0]


@pytest.mark.parametrize("flag", ["--seed $N", "--save out/n$N --load out/n$N", "--eval-iters $N"])
def test_a_megatron_script_is_held_to_the_same(flag):
    text = f"N=8\ntorchrun --nproc_per_node $N pretrain_gpt.py --micro-batch-size 1 {flag}"
    with pytest.raises(DsbatchError, match="is derived from a size"):
        resize(MegatronFile(parse_script("run.sh", text, {})), ResizeRequest(Layout(4)))


def test_the_checkpoint_folder_of_a_new_run_follows_its_sizes():
    text = "M=1\nD=out/m$M\nssh node ls $D/latest\ntorchrun --nproc_per_node 2 pretrain_gpt.py "
    text += "--micro-batch-size $M --global-batch-size 4 --save $D --load $D"
    edited, _ = MegatronFile(parse_script("run.sh", text, {}), is_new_run=True).edited(
        ResizeRequest(Layout(2)), Sizes(2, 1, 2), {}
    )
    assert edited.source.text == text.replace("M=1", "M=2")
    with pytest.raises(DsbatchError, match="--load is derived"):
        script = parse_script("run.sh", text.replace("--load $D", "--load base$M"), {})
        MegatronFile(script, is_new_run=True).edited(ResizeRequest(Layout(2)), Sizes(2, 1, 2), {})

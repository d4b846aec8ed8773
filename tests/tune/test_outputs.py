"""A trial writes nothing where the real run does."""

import json
import subprocess
from pathlib import Path

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.layout import Layout
from dsbatch.tune.command import Command
from dsbatch.tune.space import Point
from dsbatch.tune.targets.base import Request
from dsbatch.tune.varying import target_of

RUN = "torchrun --nproc_per_node 2 pretrain_gpt.py --micro-batch-size 1 --global-batch-size 8"
MEGATRON = """torchrun() {
  echo "$@"
  while [ $# -gt 0 ]; do
    case $1 in --save | --tensorboard-dir) mkdir -p "$2"; echo trial > "$2/latest" ;; esac
    case $1 in --save=*) echo trial > "${1#*=}/latest" ;; esac
    shift
  done
}
"""


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trial(path, command, gpus=None):
    target = target_of(Request(path.name, Layout(gpus), Command(tuple(command.split()))))
    folder = Path("out/trial-0/scratch").absolute()
    folder.mkdir(parents=True)
    point = Point(target.own.micro_batch, target.own.global_batch)
    return target.as_trial(target.setup(point, {}), folder), folder


@pytest.mark.parametrize(
    "text",
    [
        f"{RUN} --save real --tensorboard-dir real/tb",
        f"{RUN} --save=real",
        f"{RUN} --save \\\n  'real' 2> real/latest.log | tee -a real/latest",
        f'ARGS="--save $1"\n{RUN} $ARGS',
        f'ARGS=("--save" "${{OUT:-real}}/$(date +%s)")\n{RUN} "${{ARGS[@]}}"',
        f'if [ -d real ]; then ARGS="--save real"; fi\n{RUN} $ARGS',
        f'OUT=real\nCMD="{RUN} --save \\"$OUT\\""\neval $CMD',
        f"OUT=real\nrm -rf $OUT\nmkdir -p $OUT\necho 1 > $OUT/latest\n{RUN} --save $OUT",
    ],
)
def test_a_megatron_trial_leaves_the_real_folder_alone_in_bash(write, text):
    Path("real").mkdir()
    write("mine", "real/latest")
    setup, folder = trial(write(text, "run.sh"), "bash {config} real")
    subprocess.run(["bash", write(MEGATRON.encode() + setup.content, "trial.sh"), "real"], check=True)
    assert {path.name: path.read_text() for path in Path("real").iterdir()} == {"latest": "mine"}
    assert (folder / "latest").read_text() == "trial\n"


def test_a_trial_starts_from_the_real_checkpoint(write):
    setup, folder = trial(write(f"D=real\n{RUN} --save $D --load $D", "run.sh"), "bash {config}")
    assert setup.content.decode() == f"D=real\n{RUN} --save {folder} --load $D"


@pytest.mark.parametrize("text", [f"source more.sh\n{RUN} $MORE", f"rm -r real/old\n{RUN} --save real"])
def test_a_script_that_would_still_write_there_is_refused(write, text):
    write('MORE="--save real"', "more.sh")
    with pytest.raises(DsbatchError, match="would write where the real run does"):
        trial(write(text, "run.sh"), "bash {config}")


def test_a_config_and_a_command_are_pointed_at_the_trials_folder(write):
    config = {"train_batch_size": 8, "tensorboard": {"enabled": True, "output_path": "real"}}
    flags = "--output_dir {0} --logging-dir={0} --save-path {0}/a.pt --save true --log_dir {{trial_dir}}"
    setup, folder = trial(write(config), "run {config} " + flags.format("real"), gpus=2)
    assert setup.command.words[2:] == tuple(flags.format(folder).split())
    assert json.loads(setup.content)["tensorboard"]["output_path"] == str(folder / "tensorboard")


def test_mmengine_gets_the_trials_folder_as_its_work_dir(write):
    setup, _ = trial(write("train_dataloader = dict(batch_size=2)", "config.py"), "run {config}", gpus=2)
    assert setup.command.words[-1] == 'work_dir="out/trial-0/scratch"'

"""The hook under the real `accelerate launch` and DeepSpeed launcher, with stand-ins for the other nodes."""

import base64
import json
import os
import sys
import sysconfig

import pytest

from dsbatch.launching.launcher import free_port

HOOK = "PYTHON_DSBATCH_HOOK"
USERS_LINES = "FROM_FOLDER=1\nIN_BOTH=folder\nPYTHONPATH=/earlier/job"
# It reaches no host. It notes what a fresh shell on a node would get, and what a second job would read now.
PDSH = """#!/bin/sh
for word; do case "$word" in export*) env -i /bin/sh -c "$word /usr/bin/env" > node.env;; esac; done
cp .deepspeed_env meanwhile
echo "loss 1.5"
"""


@pytest.fixture
def environment(tmp_path):
    for folder in ("bin", "home", "tmp"):
        (tmp_path / folder).mkdir()
    for name, text in (("pdsh", PDSH), ("ssh", "#!/bin/sh\n")):
        (tmp_path / "bin" / name).write_text(text)
        (tmp_path / "bin" / name).chmod(0o755)
    (tmp_path / "hostfile").write_text("first slots=1\nsecond slots=1\n")
    (tmp_path / ".deepspeed_env").write_text(USERS_LINES)
    (tmp_path / "home/.deepspeed_env").write_text("FROM_HOME=1\nIN_BOTH=home\n")
    return {
        "PATH": os.pathsep.join([str(tmp_path / "bin"), sysconfig.get_path("scripts"), os.defpath]),
        "HOME": str(tmp_path / "home"),
        "TMPDIR": str(tmp_path / "tmp"),
        "DS_ACCELERATOR": "cpu",
    }


def launch_flags():
    flags = (
        "--use_deepspeed --num_machines 2 --machine_rank 0 --num_processes 2 --deepspeed_hostfile hostfile"
    )
    return [*flags.split(), "--main_process_ip", "127.0.0.1", "--main_process_port", str(free_port())]


def variables_on_a_node(folder):
    return dict(line.split("=", 1) for line in (folder / "node.env").read_text().splitlines())


def assert_the_users_file_never_changed(folder):
    assert (folder / "meanwhile").read_text() == (folder / ".deepspeed_env").read_text() == USERS_LINES


@pytest.mark.launches
def test_run_reaches_the_nodes_and_not_the_users_file(cli, tmp_path, environment):
    command = ["accelerate", "launch", *launch_flags(), "train.py"]
    result = cli("run", "--memory-budget", "3GiB", "--", *command, env=environment)
    assert result.returncode == 0, result.stderr
    assert_the_users_file_never_changed(tmp_path)
    node = variables_on_a_node(tmp_path)
    assert json.loads(base64.urlsafe_b64decode(node[HOOK]))["memory_budget"] == "3GiB"
    assert node["PYTHONPATH"].split(":")[0].endswith("launching/site")
    assert [node[name] for name in ("FROM_HOME", "FROM_FOLDER", "IN_BOTH")] == ["1", "1", "folder"]
    assert node["ACCELERATE_USE_DEEPSPEED"] == "true"
    assert not list((tmp_path / "tmp").glob("dsbatch-*"))


@pytest.mark.launches
def test_a_trials_variables_reach_the_nodes_and_not_the_users_file(cli, tmp_path, environment):
    (tmp_path / "ds.json").write_text('{"train_batch_size": 2, "train_micro_batch_size_per_gpu": 1}')
    command = [sys.executable, "-m", "accelerate.commands.launch", *launch_flags(), "train.py", "{config}"]
    flags = ["ds.json", "-o", "study", "--gpus", 2, "--trials", 1, "--metric", r"loss (\S+)", "--minimize"]
    result = cli("tune", *flags, "--env", "FOR_TRIALS=1", "--", *command, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    assert_the_users_file_never_changed(tmp_path)
    node = variables_on_a_node(tmp_path)
    assert (node["WANDB_MODE"], node["FOR_TRIALS"]) == ("disabled", "1")


@pytest.mark.launches
def test_the_hook_is_not_saved_by_a_script_that_replaces_pythonpath(cli, tmp_path, environment):
    command = ["env", "PYTHONPATH=/mine", "accelerate", "launch", *launch_flags(), "train.py"]
    assert cli("run", "--", *command, env=environment).returncode == 0
    saved = (tmp_path / ".deepspeed_env").read_text()
    assert "ACCELERATE_USE_DEEPSPEED" in saved and "DSBATCH" not in saved

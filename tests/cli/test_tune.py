"""Studies of a program that starts at once. tests/launched/test_tune.py has the real ones."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.launches

PROGRAM = Path(__file__).parents[1] / "tune/program.py"
SCRIPT = f"""#!/bin/bash
source "$(dirname "$0")/beside.sh"
TP=4
MBS=1  # to begin with
WORLD_SIZE=8 python {PROGRAM} --tensor-model-parallel-size $TP --micro-batch-size $MBS \\
  --global-batch-size 256 --seq-length $LENGTH --fits 2
"""
SIZES = ["--micro-batch-size", "{micro_batch}", "--global-batch-size", "{global_batch}"]
TUNE = ["tune", "job.json", "--gpus", "2", "-o", "out", "--metric", "megatron"]
RUN = ["--", sys.executable, str(PROGRAM), *SIZES]


@pytest.fixture(autouse=True)
def job(write, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    return write({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2})


def launches(folder):
    return [json.loads(line) for line in (folder / "launches").read_text().splitlines()]


def trials(folder):
    return json.loads((folder / "out/candidates.json").read_text())["candidates"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def have_ended(folder):
    return not any(psutil.pid_exists(int(pid)) for pid in (folder / "pids").read_text().split())


def test_the_best_is_found_confirmed_and_reported(cli, job, tmp_path):
    before, odd = job.read_bytes(), ["$(touch x); {a}", "--json", "{trial_dir}"]
    result = cli(*TUNE, "--json", *RUN, *odd)
    found, launched = json.loads(result.stdout), launches(tmp_path)
    sizes = [each["micro_batch"] for each in launched]
    assert sizes[0] == 2 and sizes[-2:] == [2, 8] and len(set(sizes)) == len(sizes) - 2
    assert launched[0]["rest"] == [*odd[:2], str(tmp_path / "out/trial-0")]
    assert found["gain"] == found["confirmed_gain"] == pytest.approx(3.125 / 2)
    assert job.read_bytes() == before and (tmp_path / "out/best.json").read_bytes() == before.replace(
        b": 2", b": 8"
    )
    assert {each["micro_batch"] for each in trials(tmp_path) if each["pareto"]} == {2, 4, 8}
    assert "1.56 when both were run again" in " ".join(cli("report", "out").stdout.split())

    assert cli(*TUNE, *RUN, *odd).returncode == 0 and launches(tmp_path) == launched
    assert "--overwrite" in cli(*TUNE, *RUN).stderr
    assert "would replace" in cli("tune", "out/best.json", *TUNE[2:], "--overwrite", *RUN).stderr


def test_megatron_takes_the_smallest_tp_pp_then_larger_batches(cli, write, tmp_path):
    write(SCRIPT, "run.sh")
    write("LENGTH=16", "beside.sh")
    varied = ["--vary", "tp", "--vary", "global-batch=512"]
    assert cli("tune", "run.sh", "-o", "out", *varied, "--trials", 6, "--", "bash", "run.sh").returncode == 0
    order = [(each["tp"], each["micro_batch"], each["global_batch"]) for each in launches(tmp_path)]
    assert order[:6] == [(4, 1, 256), (1, 1, 256), (2, 1, 256), (2, 2, 256), (2, 4, 256), (2, 2, 512)]
    assert [each["out_of_memory"] for each in trials(tmp_path)] == [False, True, False, False, True, False]
    assert (tmp_path / "out/best.sh").read_text() == SCRIPT.replace("TP=4", "TP=2").replace("MBS=1", "MBS=2")
    assert not list(tmp_path.glob(".*"))


def test_lengths_are_compared_by_tokens(cli):
    varied = ["--micro-batches", "2", "--vary", "seq_length=4,16", "--json"]
    found = json.loads(cli(*TUNE, *varied, *RUN, "--seq-length", "{seq_length}").stdout)
    assert found["fastest"]["options"] == {"seq_length": 16} and found["gain"] == pytest.approx(2)


def test_a_pattern_to_minimise(cli):
    metric = ["--metric", r"\(ms\): (\S+)", "--minimize", "--json"]
    found = json.loads(cli(*TUNE, *metric, *RUN, "--ends").stdout)
    assert (found["fastest"]["metric"], found["gain"]) == (128, pytest.approx(200 / 128))


def test_a_crash_and_a_hang_are_recorded_and_leave_no_process(cli, tmp_path):
    assert (
        cli(*TUNE, "--trials", 9, "--timeout", 4, *RUN, "--hangs-at", 16, "--crashes-at", 4).returncode == 0
    )
    by_size = {each["micro_batch"]: each for each in trials(tmp_path)}
    assert "--timeout" in by_size[16]["error"] and have_ended(tmp_path) and len(by_size) == 6
    assert "no such tokenizer" in by_size[4]["error"]
    assert "Traceback" in (tmp_path / "out" / by_size[4]["log"]).read_text()


def test_a_gain_that_is_not_confirmed_is_not_recommended(cli, job, tmp_path):
    said = cli(*TUNE, *RUN, "--lucky-once", 8).stdout
    assert "not confirmed" in said and "Keep your own settings" in said and "--micro-batch-size 2 " in said
    found = json.loads(cli("report", "out", "--json").stdout)
    assert (found["fastest"]["micro_batch"], found["recommended"]["trial"]) == (8, 0)
    assert (tmp_path / "out/best.json").read_bytes() == job.read_bytes()


def test_a_killed_study_ends_its_trial_and_resumes(cli, tmp_path):
    arguments = [*TUNE, *RUN, "--hangs-at", "16"]
    with subprocess.Popen([sys.executable, "-m", "dsbatch", *arguments], cwd=tmp_path) as study:
        wait_until((tmp_path / "pids").exists)
        study.kill()
    first = trials(tmp_path)
    (tmp_path / "fixed").touch()
    assert cli(*arguments).returncode == 0 and have_ended(tmp_path)
    assert [each["micro_batch"] for each in launches(tmp_path)][:3] == [2, 16, 16]
    assert trials(tmp_path)[0]["metric"] == first[0]["metric"]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ([*RUN, "--crashes-at", "2"], "KeyError: 'no such tokenizer'"),
        ([*RUN, "--own-batch", "4"], "global batch 4, not 64"),
        (["--", "no-such-program", "{config}"], "Cannot start no-such-program"),
    ],
)
def test_a_command_that_fails_as_it_is_stops_the_study(cli, tmp_path, command, cause):
    result = cli(*TUNE, *command)
    assert result.returncode == 1 and cause in result.stderr and len(trials(tmp_path)) == 1
    assert cli(*TUNE, "--trials", 1, *RUN).returncode == 0


def test_a_start_that_does_not_fit_is_no_reason_to_stop(cli):
    memory = ["--fits", "1", "--tensor-model-parallel-size", "2"]
    found = json.loads(cli(*TUNE, "--json", *RUN, *memory).stdout)
    assert [each["micro_batch"] for each in found["candidates"]] == [2, 1] and found["gain"] is None


def test_fp16_at_zero_0_is_never_the_best_though_it_is_the_users_own(cli, write, tmp_path):
    write({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 8, "fp16": {"enabled": True}})
    result = cli(*TUNE, "--vary", "zero_stage=0,1", "--trials", 3, *RUN)
    assert "Trial 0 is excluded" in result.stdout and "barely learns" in " ".join(result.stdout.split())
    assert [each["options"] for each in trials(tmp_path)] == [{}, *[{"zero_optimization.stage": 1}] * 2]
    assert json.loads((tmp_path / "out/best.json").read_text())["zero_optimization"] == {"stage": 1}


def test_trials_save_elsewhere_and_the_best_script_where_the_user_does(cli, write, tmp_path):
    text = SCRIPT.replace("$LENGTH", "16 --save real/mbs$MBS")
    write(text, "run.sh")
    write("", "beside.sh")
    assert cli("tune", "run.sh", "-o", "out", "--micro-batches", 2, "--", "bash", "run.sh").returncode == 0
    folders = [
        str(tmp_path / "out" / name / "scratch") for name in ("trial-0", "trial-1", "again-0", "again-1")
    ]
    assert [each["rest"] for each in launches(tmp_path)] == [["--save", folder] for folder in folders]
    assert (tmp_path / "out/best.sh").read_text() == text.replace("MBS=1", "MBS=2")
    assert not list(tmp_path.glob("out/*/scratch"))


def test_a_job_of_dsbatch_train_has_its_own_output_dir_in_each_trial_and_as_the_best(cli, write, tmp_path):
    section = {"model": "resnet18", "dataset": "mnist", "output_dir": "out/run"}
    write({"train_batch_size": 64, "train_micro_batch_size_per_gpu": 2, "dsbatch": section})
    assert cli(*TUNE, "--trials", 1, *RUN).returncode == 0
    for name, folder in (("trial-0/job.json", "out/trial-0/scratch"), ("best.json", "out/run-2")):
        written = json.loads((tmp_path / "out" / name).read_text())
        assert written["dsbatch"]["output_dir"] == str(tmp_path / folder)


def test_a_contrastive_job_keeps_its_micro_batch_unless_others_are_listed(cli, tmp_path):
    run = [*RUN, "--negatives_cross_device"]
    refused = cli(*TUNE, *run)
    assert refused.returncode == 1 and "in-batch negatives" in refused.stderr
    assert cli(*TUNE, "--vary", "zero_stage=0,1", *run).returncode == 0
    assert [each["micro_batch"] for each in trials(tmp_path)] == [2, 2]
    assert "another loss" in cli(*TUNE, "--overwrite", "--micro-batches", 4, *run).stderr.replace("\n", " ")


def test_a_best_with_another_global_batch_gets_advice_on_the_learning_rate(cli):
    metric = ["--metric", r"\(ms\): (\S+)", "--maximize", "--micro-batches", 2, "--global-batches", 128]
    found = json.loads(cli(*TUNE, *metric, "--json", *RUN, "--ends").stdout)
    assert "from 64 to 128. To match it, multiply the learning rate by 2" in found["notes"][0]

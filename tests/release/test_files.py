"""What a8e9e4f stored still opens, reports and resumes. Never write the files in files/ again."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.launched.harness import deepspeed_command, environment, steps_of, weights_of
from tests.launched.reference import largest_difference

FILES = Path(__file__).with_name("files")


@pytest.fixture(autouse=True)
def files(tmp_path):
    shutil.copytree(FILES, tmp_path, dirs_exist_ok=True)


def stored(folder):
    return json.loads((FILES / folder / "candidates.json").read_text())["candidates"]


def assert_all_kept(old, new):
    """New fields may be added."""
    assert [{key: now[key] for key in then} for then, now in zip(old, new, strict=False)] == old


@pytest.mark.parametrize("folder", ["run", "sweep", "plan", "estimate", "study"])
def test_each_directory_is_reported_whole(cli, tmp_path, folder):
    for flags in ([], ["--html", "page.html"], ["--csv", "table.csv"], ["--json"]):
        result = cli("report", folder, *flags)
        assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    if folder == "run":
        steps = [
            {key: value for key, value in step.items() if key != "format"} for step in steps_of(FILES / "run")
        ]
        assert_all_kept(steps, report["steps"])
        assert report["summary"] == json.loads((FILES / "run/summary.json").read_text())
    else:
        assert_all_kept(stored(folder), report["candidates"])


@pytest.mark.launches
def test_a_users_copy_of_the_launcher_resumes_the_run_from_its_checkpoint(tmp_path):
    command = deepspeed_command(2, "train.py", "--config", "job.json", "--set", "dsbatch.max_steps=7")
    subprocess.run(command, cwd=tmp_path, env=environment(2), check=True, timeout=300)
    assert_all_kept(steps_of(FILES / "run"), steps_of(tmp_path / "run"))
    unbroken = torch.load(FILES / "model-after-7-steps.pt", weights_only=True)
    assert largest_difference(weights_of(tmp_path / "run"), unbroken) < 1e-5


@pytest.mark.launches
def test_the_sweep_measures_only_what_is_new(cli):
    flags = "--gpus", 2, "--device", "cpu", "--micro-batches", "8,3,5", "-o", "sweep", "--json"
    result = cli("sweep", "--config", "job.json", *flags)
    found = json.loads(result.stdout)["candidates"]
    assert [each["micro_batch"] for each in found] == [8, 3, 5] and "Measuring 1," in result.stderr
    assert_all_kept(stored("sweep"), found)


def test_the_profile_answers_a_new_question_and_the_best_jobs_are_valid(cli):
    result = cli("plan", "--profile", "plan", "--gpus", 4, "--global-batches", 32, "--json")
    assert json.loads(result.stdout)["fastest"]["global_batch"] == 32
    assert cli("check", "plan/best.json", "sweep/best.json", "study/best.json", "--gpus", 2).returncode == 0
    assert cli("check", "estimate/best.sh").returncode == 0


def test_the_study_goes_on_from_its_trials(cli, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    flags = "--gpus", 2, "-o", "study", "--trials", 3, "--metric", r"speed: (\d+)", "--maximize", "--json"
    result = cli(
        "tune",
        "ds_config.json",
        *flags,
        "--vary",
        "zero_stage=0,1",
        "--",
        "python",
        "program.py",
        "{micro_batch}",
    )
    found = json.loads(result.stdout)["candidates"]
    assert len(found) == 3 and "from the 2 trials" in result.stderr
    assert_all_kept([{key: each[key] for key in each.keys() - {"pareto"}} for each in stored("study")], found)

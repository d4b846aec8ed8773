"""`dsbatch gpu-check` at its small size on emulated GPUs, so that it still works when it meets a real one."""

import json

import pytest

from dsbatch.gpu_check import running
from dsbatch.gpu_check.checks import CHECKS, Check
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.launching.devices import Device
from tests.launched.harness import current_megatron, environment


def test_every_check_runs_and_none_fails(cli, tmp_path):
    result = cli("gpu-check", "--small", env=environment(2, "emulated", current_megatron()))
    report = json.loads((tmp_path / "runs/gpu-check.json").read_text())
    assert (result.returncode, report["ok"]) == (0, True), report["checks"]
    assert [row["name"] for row in report["checks"]] == [check.name for check in CHECKS]
    assert {row["status"] for row in report["checks"]} == {"passed", "measured"}
    assert report["small"] and report["machine"]["device_name"] == "Emulated GPU"


def test_on_cpu_ranks_it_says_that_no_gpu_was_checked(cli):
    result = cli("gpu-check", "--device", "cpu", "--only", "the meter", env=environment(1, "cpu"))
    assert result.returncode == 0 and "nothing about a GPU" in result.stdout


def test_a_check_that_crashes_is_reported_with_its_error(tmp_path):
    checks = [
        Check("first", "memory.allocator_limit", 1),
        Check("in a rank", "memory.missing", 1),
        Check("in the parent", "commands.missing", 0),
    ]
    setup = CheckSetup("cpu", gpus=0, is_small=True, folder=tmp_path)
    first, *crashed = (result for _, result in running.run_checks(checks, setup, tmp_path / "log"))
    assert first.status == "skipped"
    assert [(result.status, "AttributeError" in result.summary) for result in crashed] == [
        ("failed", True),
        ("failed", True),
    ]


def test_a_check_that_needs_a_missing_extra_is_skipped(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "find_spec", lambda _: None)
    checks = [check for check in CHECKS if check.packages]
    for _ in range(2):  # The second run replaces the files of the first.
        report = running.check_machine(checks, Device.CPU, tmp_path / "report.json", print, is_small=False)
    skipped = CheckResult("skipped", 'it needs transformers. Run: pip install "dsbatch[hf]"')
    assert report.ok and list(report.results.values()) == [skipped, skipped]


@pytest.mark.parametrize(("is_small", "status"), [(False, "missed"), (True, "measured")])
def test_only_the_full_size_has_targets(tmp_path, is_small, status):
    result = CheckResult.against_target(CheckSetup("cuda", 2, is_small, tmp_path), False, "1.1 times", "2.3")
    assert result.status == status
    assert ("target" in result.summary) != is_small


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--only", "no such name"], "The checks are: ResNet18"),
        (["-o", "job.json"], "job.json is not from dsbatch gpu-check"),
        (["-o", "train.json"], "train.log is not from dsbatch gpu-check"),
        (["-o", "new.log"], "must name the report"),
    ],
)
def test_what_is_refused(cli, tmp_path, words, cause):
    users_files = [tmp_path / "job.json", tmp_path / "train.log"]
    for path in users_files:
        path.write_text("mine")
    result = cli("gpu-check", "--device", "cpu", "--json", *words)
    assert result.returncode == 2 and cause in json.loads(result.stdout)["error"]
    assert [path.read_text() for path in users_files] == ["mine", "mine"]

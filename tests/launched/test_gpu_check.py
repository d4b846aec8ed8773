"""`make gpu-check` in its short form on CPU ranks, so that it still works when it meets a GPU."""

import json
import subprocess
import sys

from dsbatch.launching.devices import Device
from scripts.gpu_check import __main__ as gpu_check
from scripts.gpu_check.checks import CHECKS, Check
from tests.launched.harness import ROOT


def test_every_check_runs_and_none_fails(tmp_path):
    command = [sys.executable, "-m", "scripts.gpu_check", "--device", "cpu", "-o", tmp_path / "report.json"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=1200)
    report = json.loads((tmp_path / "report.json").read_text())
    assert (result.returncode, report["ok"]) == (0, True), report["checks"]
    assert [row["name"] for row in report["checks"]] == [check.name for check in CHECKS]
    assert [row["name"] for row in report["checks"] if row["status"] == "skipped"] == [
        "the allocator's limit"
    ]
    assert report["machine"]["device"] == "cpu" and "nothing about a GPU" in result.stdout


def test_a_check_that_ends_its_launch_is_reported_with_its_error(tmp_path):
    checks = [Check("first", "memory.allocator_limit", 1), Check("second", "memory.missing", 1)]
    first, second = gpu_check._run(checks, Device.CPU, 0, tmp_path, tmp_path / "log")
    assert (first["status"], second["status"]) == ("skipped", "failed") and "AttributeError" in second[
        "summary"
    ]

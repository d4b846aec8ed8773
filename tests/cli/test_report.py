import json
import os

import pytest

from dsbatch.records.candidates import Candidate, write_candidates
from dsbatch.records.run import Step
from dsbatch.records.step_log import StepLog
from dsbatch.units import MIB


@pytest.fixture
def sweep(tmp_path):
    figures = [(8, 2.0, 800), (32, 1.03, 900), (64, 1.0, 1000), (256, 1.5, 1400)]
    candidates = [
        Candidate(2, micro, 256, 1, 256 // micro, [6], {}, seconds, [peak * MIB, 700 * MIB], measured=True)
        for micro, seconds, peak in figures
    ]
    candidates.append(Candidate(2, 7, 256, error="[bold]no[/oops] \x1b[2J"))
    write_candidates(tmp_path / "sweep", candidates, {})
    return "sweep"


@pytest.fixture
def run(tmp_path):
    for number in range(300):
        micro, peak, budget = (8, 800, 850) if 100 <= number < 200 else (64, 1000, 1100)
        change = {"reason": "memory", "message": ""} if number == 100 else None
        peaks = [(peak + 500 * (number == 250)) * MIB]
        step = Step(number, 0, 1.0, 0.1, 0.5, 256, 256, micro, 256 // micro, 1, peaks, [budget * MIB], change)
        StepLog(tmp_path / "run").append(step)
    return "run"


def test_a_sweep_shows_the_front_and_the_three_choices(cli, sweep):
    lines = [" ".join(line.split()) for line in cli("report", sweep).stdout.splitlines()]
    assert "● 2 6 256 64 4 256 1000 MiB fastest" in lines
    assert "● 2 6 256 32 8 249 900 MiB recommended" in lines
    assert "○ 2 6 256 256 1 171 1400 MiB" in lines
    assert "● 2 6 256 8 32 128 800 MiB leanest" in lines
    assert sum(line.count("●") for line in lines if "│" in line) == 3
    assert r"Failed: 2 stages, global 256, micro 7. [bold]no[/oops] \x1b[2J" in lines


def test_a_run_shows_memory_budget_and_sizes_over_time(cli, run):
    lines = [" ".join(line.split()) for line in cli("report", run).stdout.splitlines()]
    assert lines[0] == "run: 300 steps, 512 samples/s, not finished (measured)"
    assert "100-199 8 32 512 800 MiB 850 MiB 1.000 memory" in lines
    assert "1 step exceeded the budget: 250." in lines


@pytest.mark.parametrize("encoding", ["utf-8", "ascii"])
def test_a_pipe_gets_80_plain_columns(cli, sweep, run, encoding):
    result = cli("report", sweep, run, env=os.environ | {"PYTHONIOENCODING": encoding, "COLUMNS": "80"})
    assert result.returncode == 0
    assert max(map(len, result.stdout.splitlines())) <= 80
    assert "\x1b" not in result.stdout and "\\u" not in result.stdout


def test_json_is_one_document(cli, sweep):
    report = json.loads(cli("report", sweep, "--json").stdout)
    assert [report[name]["micro_batch"] for name in ("fastest", "leanest", "recommended")] == [64, 8, 32]


def test_a_folder_with_no_records(cli):
    result = cli("report", ".", "--json")
    assert result.returncode == 2
    assert "has no candidates.json" in json.loads(result.stdout)["error"]


@pytest.mark.parametrize(
    "arguments", ["report sweep", "check demo --gpus 2", "generate --gpus 2 --template demo"]
)
def test_the_quick_commands_import_no_torch(cli, sweep, arguments):
    result = cli(*arguments.split(), env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and "typer" in imported
    assert not imported & {"torch", "deepspeed", "numpy"}


def test_padding_leaves_out_the_steps_that_do_not_count_it(cli, tmp_path):
    for number, padded_tokens in enumerate([None, 100]):
        step = Step(
            number, 0, 1.0, 0.1, 0.5, 8, 8, 8, 1, 1, [MIB], [MIB], tokens=80, padded_tokens=padded_tokens
        )
        StepLog(tmp_path / "run").append(step)
    assert "160 tokens/s, 20% padding" in " ".join(cli("report", "run").stdout.split())

"""The monitor on real memory, and the sweep that tells the tests how much there is."""

import json
import re
import signal
import subprocess
import sys
from functools import partial

import pytest

from dsbatch.units import MIB
from tests.launched.harness import TOYS, TRAIN, deepspeed, environment, job, steps_of


def greedy_job(output_dir, **section):
    toy = {"model": f"{TOYS}:greedy", "dataset": f"{TOYS}:of_2048", "stages": 2, "cuts": [3]}
    return job(output_dir, global_batch=64, micro_batch=64, lr=0.001, **(toy | section))


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    """A sweep that is interrupted after its first candidate, and run again."""
    folder = tmp_path_factory.mktemp("sweep")
    (folder / "job.json").write_text(json.dumps(greedy_job(folder / "run", max_steps=1)))
    command = [sys.executable, "-m", "dsbatch", "sweep", "--config", "job.json", "--gpus", "2", "-o", "out"]
    command += ["--micro-batches", "64,7,32,16", "--steps", "2", "--json"]
    options = {"cwd": folder, "env": environment(2) | {"TOY_DIES_AT_32": "1"}, "text": True}

    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=hear, **options) as first:
        next(line for line in first.stderr if line.startswith("2/4"))
        first.send_signal(signal.SIGINT)
        assert first.wait(timeout=30) == 130
    before = json.loads((folder / "out/candidates.json").read_text())["candidates"]
    second = subprocess.run(command, capture_output=True, timeout=300, **options)
    assert second.returncode == 0, second.stderr
    after = {each["micro_batch"]: each for each in json.loads(second.stdout)["candidates"]}
    return folder, before, after


def test_an_interrupted_sweep_resumes(sweep):
    _, before, after = sweep
    assert [each["micro_batch"] for each in before] == [64, 7]
    assert list(after) == [64, 7, 32, 16]
    assert after[64] == before[0]


def test_a_candidate_that_fails_is_recorded(sweep):
    after = sweep[2]
    assert "Nearest that work" in after[7]["error"]
    assert "killed" in after[32]["error"]
    assert [(each["measured"], each["pareto"]) for each in after.values()] == [
        (True, True),
        (False, False),
        (False, False),
        (True, True),
    ]


def test_a_candidates_memory_is_its_own(sweep):
    large, small = sweep[2][64], sweep[2][16]
    assert small["idle_bytes"] == pytest.approx(large["idle_bytes"], abs=20 * MIB)
    assert small["peak_bytes"][0] < large["peak_bytes"][0] - 150 * MIB


def test_the_best_launches_and_is_not_replaced_unasked(sweep, cli):
    best = sweep[0] / "out/best.json"
    result = cli("train", "--config", best, "--gpus", 2, "--json", env=environment(2))
    assert json.loads(result.stdout)["steps"] == 1
    assert steps_of(sweep[0] / "out/run")[0]["micro_batch"] == 64
    again = cli("train", "--config", best, "--gpus", 2, env=environment(2))
    assert again.returncode == 1 and "--overwrite" in again.stderr
    other = cli("sweep", "--config", "demo", "--gpus", 2, "-o", best.parent, env=environment(2))
    assert other.returncode == 1 and "another job" in other.stderr


def test_the_peak_is_under_a_dropped_budget_and_the_size_comes_back(sweep, write, tmp_path):
    large, small = (max(sweep[2][size]["peak_bytes"]) for size in (64, 16))
    low, high = small + (large - small) * 2 // 5, 2 * large
    schedule = [[0, high], [1, low], [6, high], [22, low], [26, high]]
    config = greedy_job(tmp_path, max_steps=31, monitor={"memory_budget": schedule})
    deepspeed(2, TRAIN, "--config", write(config))

    steps = steps_of(tmp_path)
    sizes = [step["micro_batch"] for step in steps]
    assert [step["budget_bytes"] for step in steps[21:23]] == [[high] * 2, [low] * 2]
    assert all(max(step["peak_bytes"]) <= min(step["budget_bytes"]) for step in steps)
    assert max(steps[0]["peak_bytes"]) > low and max(steps[21]["peak_bytes"]) > low
    assert [steps[number]["change"]["reason"] for number in (1, 22)] == ["memory", "memory"]
    assert sizes[25] == 16
    assert sizes[26:] == [sizes[21]] * 5
    assert {(step["samples"], step["micro_batch"] * step["accumulation"]) for step in steps} == {(64, 64)}


def test_a_budget_that_nothing_fits_says_once_what_is_needed(write, tmp_path):
    config = job(tmp_path, stages=2, epochs=2, monitor={"memory_budget": "50MiB"})
    result = deepspeed(2, TRAIN, "--config", write(config), exit_code=1)
    [needed] = re.findall(
        r"Even the smallest micro-batch, 1, does not fit: rank \d needs (\d+) MiB", result.stderr
    )
    assert int(needed) * MIB == pytest.approx(max(steps_of(tmp_path)[0]["peak_bytes"]), rel=0.05)
    assert "Traceback" not in result.stderr

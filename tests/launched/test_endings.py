"""A job that fails, or is stopped, says so once and leaves no rank behind."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil
import pytest

from dsbatch.records import checkpoints
from dsbatch.train.shutdown import is_alive
from tests.launched.harness import ROOT, TRAIN, deepspeed, deepspeed_command, environment, job, steps_of


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"stagse": 2}, 'Did you mean "stages"?'),
        (
            {"model": "vgg11", "dataset": "synthetic", "image_size": 28},
            "fails on samples of shape 3 × 28 × 28",
        ),
        ({"extra": {"optimizer": {"type": "SGD", "params": {"lr": 0.1, "nesterov": True}}}}, "Nesterov"),
    ],
    ids=["file", "model", "deepspeed"],
)
def test_a_bad_job_fails_once_before_any_training(write, tmp_path, settings, message):
    result = deepspeed(2, TRAIN, "--config", write(job(tmp_path / "run", **settings)), exit_code=1)
    output = result.stdout + result.stderr
    assert output.count(message) == 1
    assert "Traceback" not in output
    assert not (tmp_path / "run").exists()


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.parametrize(
    ("starter", "send", "number"),
    [
        ("dsbatch", os.killpg, signal.SIGINT),
        ("dsbatch", os.kill, signal.SIGKILL),
        ("dsbatch", os.kill, signal.SIGTERM),
        ("deepspeed", os.kill, signal.SIGTERM),
        ("deepspeed", os.killpg, signal.SIGINT),
    ],
)
def test_no_rank_outlives_a_signal_and_all_but_a_kill_leave_a_checkpoint(
    write, tmp_path, starter, send, number
):
    file = write(job(tmp_path, stages=2, epochs=10**6))
    command = [sys.executable, "-m", "dsbatch", "train", "--gpus", "2", "--config", file]
    if starter == "deepspeed":
        command = deepspeed_command(2, TRAIN, "--config", file)
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(
            command,
            env=environment(2, forks=False),
            stdout=log,
            stderr=log,
            start_new_session=True,
            preexec_fn=hear,
        )
    try:
        steps = tmp_path / "steps.jsonl"
        wait_until(lambda: steps.exists() and steps.stat().st_size, 180)
        tree = psutil.Process(process.pid).children(recursive=True)
        assert len(tree) >= 3
        send(process.pid, number)
        assert process.wait(timeout=30) != 0
        wait_until(lambda: not any(map(is_alive, tree)), 30)
        assert number == signal.SIGKILL or checkpoints.listed(tmp_path), (tmp_path / "log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert steps_of(tmp_path)[0]["step"] == 0
    if number == signal.SIGTERM:
        assert checkpoints.read(checkpoints.listed(tmp_path)[0]).manifest.step == len(steps_of(tmp_path))
    if starter == "dsbatch":
        assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_finished_job_exits_cleanly_though_gloos_threads_lag_behind(write, tmp_path):
    config = write(job(tmp_path, stages=2, max_steps=2))
    result = deepspeed(2, ROOT / "tests/launched/ranks/endings.py", "--config", config, forks=False)
    assert "Done: 2 steps" in result.stdout and "terminate called" not in result.stderr

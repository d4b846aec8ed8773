"""`dsbatch run` as a wrapper. tests/launched/test_run.py has real Trainers."""

import os
import select
import signal
import subprocess
import sys
import time

import psutil
import pytest

PYTHON = "--", sys.executable, "-c"


def test_arguments_input_and_status_pass_through(cli):
    code = "import sys; print(sys.argv[1:], input()); sys.exit(7)"
    result = cli("run", *PYTHON, code, "$(touch x)", "--help", "", input="typed")
    assert (result.returncode, result.stdout) == (7, "['$(touch x)', '--help', ''] typed\n")
    assert "No Trainer started" in result.stderr


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_is_passed_on(number):
    # Python would not run the handler of a signal that came just before one long blocking call.
    code = f"import os, signal, time; signal.signal({int(number)}, lambda *_: os._exit(9)); print(flush=True)"
    code += "; [time.sleep(0.1) for _ in range(600)]"
    command = [sys.executable, "-m", "dsbatch", "run", *PYTHON, code]

    def as_from_a_shell():
        signal.signal(number, signal.SIG_DFL)

    with subprocess.Popen(
        command, stdin=-1, stdout=-1, start_new_session=True, preexec_fn=as_from_a_shell
    ) as run:
        run.stdout.readline()
        run.send_signal(number)
        assert run.wait(30) == 9


def test_the_command_and_its_children_end_when_dsbatch_is_killed():
    code = (
        "import subprocess, sys; sys.stdin.readline(); subprocess.run(['sh', '-c', 'echo; exec sleep 600'])"
    )
    with subprocess.Popen(
        [sys.executable, "-m", "dsbatch", "run", *PYTHON, code], stdin=-1, stdout=-1
    ) as run:
        while len(psutil.Process(run.pid).children()) < 2:  # The command, and the process that watches.
            time.sleep(0.05)
        run.stdin.close()
        run.stdout.readline()
        run.kill()
        assert select.select([run.stdout], [], [], 60)[0]
        assert run.stdout.read() == b""  # It closes only when all of them have ended.


def test_a_killed_command_gives_a_shells_status(cli):
    assert cli("run", *PYTHON, "import os; os.kill(os.getpid(), 9)").returncode == 137


def test_the_users_own_sitecustomize_still_runs(cli, write, tmp_path):
    write("MARK = 'mine'", "sitecustomize.py")
    code = "import sitecustomize, sys; print(sitecustomize.MARK, 'torch' in sys.modules)"
    assert cli("run", *PYTHON, code, env=os.environ | {"PYTHONPATH": str(tmp_path)}).stdout == "mine False\n"


@pytest.mark.parametrize(
    ("words", "code", "cause"),
    [
        (["--", "no-such-program"], 127, "Cannot start no-such-program"),
        (["--memory-budget", "lots", "--", "true"], 2, "lots"),
        (["--loss-kind", "token_means", "--", "true"], 2, 'Did you mean "token_mean"?'),
    ],
)
def test_what_cannot_start(cli, words, code, cause):
    result = cli("run", *words)
    assert result.returncode == code and cause in result.stderr

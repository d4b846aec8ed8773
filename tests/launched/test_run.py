"""`dsbatch run` around a Trainer script that knows nothing of dsbatch. test_tune.py has torchrun."""

import os

from dsbatch.launching.launcher import free_port
from dsbatch.units import GIB
from tests.launched.harness import ROOT, environment, steps_of

PROGRAM = [
    ROOT / "tests/launched/ranks/programs.py",
    "trainer",
    "--deepspeed",
    ROOT / "examples/trainer_config.json",
]
PROGRAM += ["--output_dir", "out", "--max_steps", 3]
PDSH = """#!/bin/bash
# Runs the command here once for each of two nodes, with none of the caller's environment.
command="${*:6}"
for node in 0 1; do
    env -i PATH="$PATH" DS_ACCELERATOR=cpu GLOO_SOCKET_IFNAME=lo OMP_NUM_THREADS=1 \\
        bash -c "${command//%n/$node}" &
    nodes+=($!)
done
wait "${nodes[0]}" && wait "${nodes[1]}"
"""


def test_deepspeeds_launcher_takes_the_monitor_to_other_nodes(cli, write, tmp_path):
    write(PDSH, "pdsh").chmod(0o755)
    hosts, variables = (
        write("127.0.0.1 slots=1\n127.0.0.2 slots=1\n", "hostfile"),
        environment(2, "cpu", forks=False),
    )
    variables["PATH"] = f"{tmp_path}{os.pathsep}{variables['PATH']}"
    launcher = ["deepspeed", "--hostfile", hosts, "--no_ssh_check", "--master_addr", "127.0.0.1"]
    launcher += ["--master_port", free_port()]
    result = cli(
        "run", "--memory-budget", "3GiB", "--loss-kind", "as_loaded", "--", *launcher, *PROGRAM, env=variables
    )
    assert result.returncode == 0 and "This Trainer is monitored" in result.stderr.splitlines()[-1]
    assert [each["budget_bytes"] for each in steps_of(tmp_path / "out/dsbatch")] == [[3 * GIB] * 2] * 3
    assert all('"as_loaded"' in each["as_loaded"] for each in steps_of(tmp_path / "out/dsbatch"))


def test_accelerate_launch(cli, tmp_path):
    launcher = [
        "accelerate",
        "launch",
        "--multi_gpu",
        "--num_processes",
        2,
        "--main_process_port",
        free_port(),
    ]
    variables = environment(2, forks=False) | {"OMP_NUM_THREADS": "1"}
    options = "-o", "records", "--speedups", "chunked_loss"
    result = cli("run", *options, "--", *launcher, *PROGRAM, "--do_eval", env=variables)
    assert result.returncode == 0 and 'The speed-up "chunked_loss" is off' in result.stderr
    assert [each["data_parallel"] for each in steps_of(tmp_path / "records")] == [2] * 3
    assert "eval_loss" in (tmp_path / "out/eval_results.json").read_text()  # Its batches do not fit whole.

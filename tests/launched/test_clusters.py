"""`launchers/train.py` under mpirun, under srun's variables, and on nodes that share no folder."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.launched.harness import TRAIN, environment, job
from tests.launched.test_checkpoints import assert_unbroken, setting


@pytest.mark.skipif(not shutil.which("mpirun"), reason="needs mpirun")
def test_mpirun_trains_without_mpi4py(write, tmp_path):
    write("raise ImportError('DeepSpeed was left to find the ranks')", "mpi4py.py")
    config = job(tmp_path / "run", max_steps=3, **setting(2, cuts=[3]))
    variables = environment(2, first=[tmp_path]) | {"OMPI_MCA_rmaps_base_oversubscribe": "1"}
    if os.geteuid() == 0:
        variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    command = ["mpirun", "-n", "2", sys.executable, TRAIN, "--config", write(config)]
    result = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert "arning" not in result.stdout + result.stderr
    assert_unbroken(config, 3)


def test_nodes_that_share_no_folder_hear_of_it_before_the_first_step(write, tmp_path):
    file, ranks = write(job("runs/a", max_steps=3, **setting(2, cuts=[3]))), []
    slurm = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}
    slurm |= {"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "SLURM_STEP_NODELIST": "127.0.0.[1-2]"}
    for rank in "01":
        (tmp_path / rank).mkdir()
        variables = environment(2, "cpu") | slurm | {"SLURM_PROCID": rank, "SLURM_NODEID": rank}
        options = {"cwd": tmp_path / rank, "env": variables | {"GLOO_SOCKET_IFNAME": "lo"}, "text": True}
        ranks.append(subprocess.Popen([sys.executable, TRAIN, "--config", file], stderr=-1, **options))
    try:
        said = [" ".join(rank.communicate(timeout=120)[1].split()) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert [rank.returncode for rank in ranks] == [1, 1]
    assert "Rank 1 on" in said[0] and "does not see the runs/a" in said[0]
    assert not list(tmp_path.glob("[01]/*"))

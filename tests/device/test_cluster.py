import pytest

from dsbatch.device import cluster
from dsbatch.device.cluster import RankPosition, export_rank_variables
from dsbatch.errors import UnreadableError

FIVE = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_ADDR", "MASTER_PORT")
SRUN = {
    "SLURM_JOB_ID": "77",
    "SLURM_STEP_ID": "0",
    "SLURM_PROCID": "17",
    "SLURM_NTASKS": "20",
    "SLURM_LOCALID": "1",
    "SLURM_NODEID": "2",
    "SLURM_STEP_TASKS_PER_NODE": "8(x2),4",
    "SLURM_STEP_NODELIST": "rack[1-2]-gpu[03,07-09],login",
    "CUDA_VISIBLE_DEVICES": "0,1,2,3",
}
MPIRUN = {f"OMPI_COMM_WORLD_{name}": "1" for name in ("RANK", "LOCAL_RANK")}
MPIRUN |= {"OMPI_COMM_WORLD_SIZE": "4", "OMPI_COMM_WORLD_LOCAL_SIZE": "2"}


def exported(variables):
    export_rank_variables(variables := dict(variables))
    return variables


def test_under_srun_each_rank_takes_the_gpu_of_its_local_id():
    found = exported(SRUN)
    assert [found[name] for name in FIVE[:4]] == ["17", "20", "1", "rack1-gpu03"]
    assert RankPosition.read(found) == RankPosition(17, 20, 1, 4)
    assert found["MASTER_PORT"] == exported(SRUN | {"SLURM_PROCID": "0"})["MASTER_PORT"]
    assert found["MASTER_PORT"] != exported(SRUN | {"SLURM_STEP_ID": "1"})["MASTER_PORT"]


def test_a_task_that_slurm_gave_one_gpu_takes_that_one_and_keeps_its_local_rank():
    found = exported(exported(SRUN | {"CUDA_VISIBLE_DEVICES": "0"}))
    assert (found["LOCAL_RANK"], RankPosition.read(found).local_rank) == ("0", 1)


def test_torchrun_inside_srun_keeps_its_own_variables():
    own = dict(zip(FIVE, ("5", "8", "5", "host", "1234"), strict=True)) | {"LOCAL_WORLD_SIZE": "8"}
    found = exported(SRUN | own | {"CUDA_VISIBLE_DEVICES": "0"})
    assert found.items() >= own.items() and RankPosition.read(found) == RankPosition(5, 8, 5, 8)


def test_mpirun_on_several_machines_needs_an_address_or_mpi4py(monkeypatch):
    assert exported(MPIRUN | {"MASTER_ADDR": "first"})["LOCAL_RANK"] == "1"
    assert exported(MPIRUN | {"OMPI_COMM_WORLD_LOCAL_SIZE": "4"})["MASTER_ADDR"] == "127.0.0.1"
    monkeypatch.setattr(cluster, "find_spec", lambda _: None)
    with pytest.raises(UnreadableError, match="-x MASTER_ADDR=HOST"):
        exported(MPIRUN)
    monkeypatch.setattr(cluster, "find_spec", lambda _: True)
    assert "MASTER_ADDR" not in exported(MPIRUN)


def test_mpirun_inside_a_slurm_job_has_one_port_although_only_some_nodes_are_in_a_step():
    first = MPIRUN | {"MASTER_ADDR": "first", "PMIX_NAMESPACE": "9", "SLURM_JOB_ID": "77"}
    assert exported(first)["MASTER_PORT"] == exported(first | {"SLURM_STEP_ID": "0"})["MASTER_PORT"]


def test_ranks_that_share_a_gpu_look_like_separate_hosts_to_nccl():
    common = {"DSBATCH_SHARE_GPU": "1", "WORLD_SIZE": "2", "LOCAL_SIZE": "2", "CUDA_VISIBLE_DEVICES": "3,3"}
    first, second = (exported(common | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01")
    assert first["NCCL_HOSTID"] != second["NCCL_HOSTID"] and RankPosition.read(second).local_rank == 1
    assert [second[name] for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME")] == [
        "0",
        "3",
        "lo",
    ]


def test_a_batch_script_that_forgot_srun_is_not_left_waiting_for_its_other_ranks(monkeypatch):
    monkeypatch.setenv("ENVIRONMENT", "BATCH")
    monkeypatch.setenv("SLURM_NTASKS", "8")
    with pytest.raises(UnreadableError, match="srun"):
        cluster.world_size()
    monkeypatch.setenv("SLURM_STEP_ID", "0")
    assert cluster.world_size() == 8

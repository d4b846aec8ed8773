"""The rank, local rank and world size, from the environment variables of whichever launcher started it.

Free of torch, since the variables must be complete before CUDA and DeepSpeed read them.
"""

import os
import re
import zlib
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from importlib.util import find_spec

from dsbatch.errors import UnreadableError

SHARE_GPU_VARIABLE = "DSBATCH_SHARE_GPU"
"""Set to 1, it puts all ranks of one machine on its first GPU. That is for testing."""
_LOCAL_RANK_VARIABLE = "DSBATCH_LOCAL_RANK"
"""The true local rank, where `LOCAL_RANK` had to become 0 because DeepSpeed takes it as the GPU's index."""

# Under srun the variables of Slurm are there too, so the launcher nearest to the rank comes first.
_RANK = ("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
_WORLD_SIZE = ("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS")
_LOCAL_RANK = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
_LOCAL_SIZE = ("LOCAL_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_MPIRUN_JOB_ID = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid")
_SRUN_JOB_ID = ("SLURM_JOB_ID", "SLURM_STEP_ID")
PORTS = range(20_000, 30_000)  # These are below Linux's range of ephemeral ports.


@dataclass(frozen=True)
class RankPosition:
    rank: int
    world_size: int
    local_rank: int
    local_size: int
    """The number of ranks on this machine."""

    @classmethod
    def read(cls, variables: Mapping[str, str] = os.environ) -> "RankPosition":
        """A process that no launcher started is rank 0 of 1."""
        return cls(
            _first(variables, *_RANK) or 0,
            _first(variables, *_WORLD_SIZE) or 1,
            _first(variables, _LOCAL_RANK_VARIABLE, *_LOCAL_RANK) or 0,
            _first(variables, *_LOCAL_SIZE) or _slurm_tasks_on_this_node(variables) or 1,
        )


def local_rank() -> int:
    return RankPosition.read().local_rank


def local_ranks() -> int:
    """The number of ranks on this machine."""
    return RankPosition.read().local_size


def world_size() -> int:
    """The launcher's world size. Raises if no launcher started this process."""
    is_batch_script = os.environ.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in os.environ
    if size := _first(
        os.environ, *(name for name in _WORLD_SIZE if not (is_batch_script and "SLURM" in name))
    ):
        return size
    raise UnreadableError(
        "No launcher started this script. Use `deepspeed --num_gpus N launchers/train.py --config JOB`, "
        "`dsbatch train --config JOB --gpus N`, or srun or mpirun."
    )


def export_rank_variables(variables: MutableMapping[str, str] = os.environ) -> None:
    """Set the five variables that DeepSpeed needs. Without all of them, it imports mpi4py to find them."""
    position = RankPosition.read(variables)
    has_one_gpu_of_its_own = (
        _first(variables, *_LOCAL_RANK[:-1]) is None  # Started by srun directly, as with --gpus-per-task=1.
        and re.fullmatch("[^,]+", variables.get("CUDA_VISIBLE_DEVICES", ""))
    )
    found = {
        "RANK": position.rank,
        "WORLD_SIZE": position.world_size,
        "LOCAL_RANK": position.local_rank,
        "LOCAL_SIZE": position.local_size,
        "MASTER_PORT": _port(variables),
    }
    for name, value in found.items():
        variables.setdefault(name, str(value))
    if "MASTER_ADDR" not in variables and (address := _master_address(variables, position)):
        variables["MASTER_ADDR"] = address
    if variables.get(SHARE_GPU_VARIABLE) == "1":
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        first = variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        variables.update(CUDA_VISIBLE_DEVICES=first, NCCL_HOSTID=f"dsbatch-rank-{position.rank}")
        variables.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    if variables.get(SHARE_GPU_VARIABLE) == "1" or has_one_gpu_of_its_own:
        variables.update({_LOCAL_RANK_VARIABLE: str(position.local_rank), "LOCAL_RANK": "0"})
        if "OMPI_COMM_WORLD_LOCAL_RANK" in variables:  # DeepSpeed requires the two to agree.
            variables["OMPI_COMM_WORLD_LOCAL_RANK"] = "0"


def _master_address(variables: Mapping[str, str], position: RankPosition) -> str | None:
    """The host of rank 0, or None if DeepSpeed can get it from mpi4py."""
    if position.local_size == position.world_size:
        return "127.0.0.1"
    is_mpirun = _is_mpirun(variables)
    if is_mpirun and find_spec("mpi4py"):
        return None
    names = ("SLURM_STEP_NODELIST", "SLURM_JOB_NODELIST", "SLURM_NODELIST")
    if not is_mpirun and (hosts := next(filter(None, map(variables.get, names)), None)):
        # The first host of a list such as "rack[1-2]-gpu[03,07-09],login".
        return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).split(",")[0]
    raise UnreadableError(
        "The ranks are on several machines, and the launcher does not say where rank 0 is. Pass its host "
        "name in MASTER_ADDR: `-x MASTER_ADDR=HOST` for Open MPI, or `-genv MASTER_ADDR HOST` for MPICH."
    )


def _is_mpirun(variables: Mapping[str, str]) -> bool:
    return _first(variables, "OMPI_COMM_WORLD_RANK", "MPI_LOCALRANKID") is not None


def _port(variables: Mapping[str, str]) -> int:
    """A port that is the same on all ranks of a job, and most likely differs from other jobs' ports."""
    # Under mpirun inside a Slurm job, only the ranks of some nodes have Slurm's ids.
    names = _MPIRUN_JOB_ID if _is_mpirun(variables) else _SRUN_JOB_ID
    job = " ".join(variables.get(name, "") for name in names)
    return PORTS[zlib.crc32(job.encode()) % len(PORTS)]


def _slurm_tasks_on_this_node(variables: Mapping[str, str]) -> int:
    """This node's task count, from a list such as "8(x3),4": three nodes of 8 tasks, and then one of 4."""
    listed = variables.get("SLURM_STEP_TASKS_PER_NODE") or variables.get("SLURM_TASKS_PER_NODE", "")
    node = _first(variables, "SLURM_NODEID") or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", listed):
        if (node := node - int(nodes or 1)) < 0:
            return int(tasks)
    return 0


def _first(variables: Mapping[str, str], *names: str) -> int | None:
    return next((int(variables[name]) for name in names if variables.get(name, "").isdecimal()), None)

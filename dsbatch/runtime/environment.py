"""What the launcher tells a rank through its environment. Free of torch, so it answers before the imports."""

import os

from dsbatch.errors import UnreadableError

OWNER_VARIABLE = "DSBATCH_OWNER_PID"
"""The dsbatch command that started this job, and without which it must not go on."""
FAILURE_VARIABLE = "DSBATCH_FAILURE_FILE"
"""Where the first rank to fail leaves its message for that command."""


def local_rank() -> int:
    return _first("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID") or 0


def local_ranks() -> int:
    """Ranks on this machine."""
    return _first("LOCAL_SIZE", "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS") or 1


def world_size() -> int:
    if size := _first("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_NTASKS"):
        return size
    raise UnreadableError(
        "No launcher started this script. Use `deepspeed --num_gpus N launchers/train.py --config JOB`, "
        "or `dsbatch train --config JOB --gpus N`."
    )


def _first(*names: str) -> int | None:
    return next((int(os.environ[name]) for name in names if os.environ.get(name, "").isdigit()), None)

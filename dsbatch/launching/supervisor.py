"""Restart training with a smaller micro-batch when the ranks die of an OOM."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from dsbatch.device.environment import STATUS_VARIABLE, read_status
from dsbatch.errors import DsbatchError, OutOfMemoryError
from dsbatch.job_files.job import Job
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job
from dsbatch.records import checkpoints


def supervise(
    job: Job, placement: Placement, output: IO[Any] | None, warn: Callable[[str], None], *, overwrite: bool
) -> None:
    """Run the job to its end, halving the micro-batch at each restart.

    A job with neither a monitor nor `checkpoint_every` is not restarted.
    """
    limit: list[str] = []
    max_micro_batch = None
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        status = Path(scratch)
        while True:
            try:
                flags = [*limit, *["--overwrite"] * overwrite]
                launch_job(job.config, flags, placement, output, {STATUS_VARIABLE: str(status)})
                return
            except OutOfMemoryError as error:
                failed, has_started = read_status(status)
                can_change = job.monitor is not None or job.checkpoint_every
                if not can_change or failed <= 1:
                    raise
                if max_micro_batch and failed > max_micro_batch:
                    raise DsbatchError(
                        f"{error.cause} No micro-batch can be smaller than BatchNorm's group of {failed} "
                        f'samples. "batch_norm_group": {max(2, max_micro_batch)} is the next to try, and '
                        "changes what is learned."
                    ) from error
                cause = error.cause
            max_micro_batch, overwrite = failed // 2, overwrite and not has_started
            limit = [f"--most-micro-batch={max_micro_batch}"]
            origin = (
                "the last checkpoint" if checkpoints.listed(job.output_dir) and not overwrite else "step 0"
            )
            warn(f"{cause} Restarting from {origin}, with a micro-batch of at most {max_micro_batch}.")

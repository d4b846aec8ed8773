"""Training to the end: start again, at a smaller micro-batch, when the ranks die for want of memory."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from dsbatch.device.environment import STATUS_VARIABLE, read_status
from dsbatch.errors import OutOfMemoryError
from dsbatch.jobs.job import Job
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job
from dsbatch.records import checkpoints


def supervise(
    job: Job, placement: Placement, output: IO[Any] | None, warn: Callable[[str], None], *, overwrite: bool
) -> None:
    """Each restart halves the micro-batch. A job that fixes its sizes and saves nothing has none."""
    limit: list[str] = []
    most = None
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
                if not can_change or failed <= 1 or (most and failed > most):
                    raise
                cause = error.cause
            most, overwrite = failed // 2, overwrite and not has_started
            limit = [f"--most-micro-batch={most}"]
            origin = (
                "the last checkpoint" if checkpoints.listed(job.output_dir) and not overwrite else "step 0"
            )
            warn(f"{cause} Restarting from {origin}, at a micro-batch of at most {most}.")

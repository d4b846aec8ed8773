"""Running one of dsbatch's tasks on a job's ranks, and collecting its result."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dsbatch.errors import OutOfMemoryError
from dsbatch.launching.devices import Placement
from dsbatch.launching.launcher import launch_job

RESULT_FILE = "result.json"
"""What rank 0 writes into the task's folder."""


@contextmanager
def run_task(
    module: str,
    config: dict[str, Any],
    arguments: Mapping[str, Any],
    placement: Placement,
    variables: Mapping[str, str] | None = None,
    on_partial_result: Callable[[], None] | None = None,
) -> Iterator[Path]:
    """Call the module's `run(job, folder, **arguments)` on every rank, and then yield that temporary folder.

    If the ranks run out of memory after they have written a result, `on_partial_result` is called in place of
    the error.
    """
    with tempfile.TemporaryDirectory(prefix="dsbatch-") as scratch:
        folder = Path(scratch)
        task = json.dumps({"module": module, "folder": scratch, "arguments": arguments})
        try:
            launch_job(config, [f"--task={task}"], placement, subprocess.DEVNULL, variables)
        except OutOfMemoryError:
            if not on_partial_result or not (folder / RESULT_FILE).exists():
                raise
            on_partial_result()
        yield folder

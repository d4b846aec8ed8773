"""Finding out at start-up whether all ranks see the same `output_dir`."""

import os
import socket
import time
import uuid
from contextlib import ExitStack, suppress
from pathlib import Path

from torch import distributed

from dsbatch.files import cannot_write
from dsbatch.integrations.deepspeed.accelerator import world

_WAIT_SECONDS = 5  # For a network file system to show another machine's new file.


def rank_without(folder: Path) -> str | None:
    """The name of the first rank that cannot see what rank 0 writes in `folder`, or None.

    Call it on all ranks. The folder must exist on rank 0.
    """
    probe = folder / world().gather_objects(f".dsbatch-{uuid.uuid4().hex}")[0]
    with ExitStack() as cleanup:
        with world().together():
            if distributed.get_rank() == 0:
                _create(probe, cleanup)
        own = None if _appears(probe) else f"Rank {distributed.get_rank()} on {socket.gethostname()}"
        return world().first_of_any(own)


def _create(probe: Path, cleanup: ExitStack) -> None:
    try:
        probe.touch()
        cleanup.callback(probe.unlink)
    except OSError as error:
        raise cannot_write(probe.parent, error) from error


def _appears(probe: Path) -> bool:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not os.access(probe, os.F_OK):
        if time.monotonic() > deadline:
            return False
        for folder in reversed(probe.parents):  # Opening a folder makes NFS check its cached entries.
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY))
        time.sleep(0.1)
    return True

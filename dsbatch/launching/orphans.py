"""`python -m dsbatch.launching.orphans PID` ends that process and its descendants if its own stdin closes.

Its parent holds the other end, which closes when the parent is killed and so can pass on no signal.
"""

import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_GRACE_SECONDS = 30
"""For a training process to save on SIGTERM. DeepSpeed's launcher gives as much."""


@contextmanager
def ending_with_this_process(pid: int) -> Iterator[None]:
    command = [sys.executable, "-m", __name__, str(pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def signal_and_wait(processes: list[psutil.Process], number: int, seconds: float) -> list[psutil.Process]:
    """Send the signal, and return the processes that have not ended after that time."""
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
    return psutil.wait_procs(processes, timeout=seconds)[1]


def _end_when_orphaned(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        command = psutil.Process(pid)
        sys.stdin.read()
        tree = [command, *command.children(recursive=True)]
        for number in (signal.SIGTERM, signal.SIGKILL):
            tree = signal_and_wait(tree, number, _GRACE_SECONDS)


if __name__ == "__main__":
    _end_when_orphaned(int(sys.argv[1]))

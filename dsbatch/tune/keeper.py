"""`python -m dsbatch.tune.keeper COMMAND...` runs a command, and leaves no process of it behind.

It kills all descendants when the command exits, or when its own stdin closes, which happens if its parent
process is killed.
"""

import ctypes
import select
import signal
import subprocess
import sys

import psutil

from dsbatch.launching.orphans import signal_and_wait

_SET_CHILD_SUBREAPER = 36
_GRACE_SECONDS = 5
"""Time after SIGTERM for `srun`, `mpirun` or a container client to stop its remote processes."""


def keep(command: list[str]) -> int:
    if sys.platform == "linux":  # Orphans then become this process's children, in whatever session.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"Cannot start {command[0]}: {error.strerror}.")
        return 127
    try:
        while (code := process.poll()) is None:
            if select.select([sys.stdin], [], [], 0.05)[0]:
                return 0
        return 128 - code if code < 0 else code
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for number in (signal.SIGTERM, *[signal.SIGKILL] * 5):
            signal_and_wait(psutil.Process().children(recursive=True), number, _GRACE_SECONDS)


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1:]))

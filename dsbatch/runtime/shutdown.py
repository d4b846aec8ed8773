"""How a rank exits: with one error message for all ranks, and as soon as its launcher has exited."""

import os
import re
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

import psutil

from dsbatch.device.cluster import local_rank
from dsbatch.device.environment import FAILURE_VARIABLE, OUT_OF_MEMORY_EXIT, OWNER_VARIABLE
from dsbatch.errors import DsbatchError, OutOfMemoryError, is_out_of_memory, one_line
from dsbatch.terminal import say

_GRACE_SECONDS = 4
_SAVE_SECONDS = 25
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")


@contextmanager
def as_rank() -> Iterator[None]:
    # Python's own SIGINT handler runs only after a collective returns, which never happens if a peer has
    # died.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_follow_starters, daemon=True).start()
    try:
        yield
    except OutOfMemoryError as error:
        _run_out(error)
    except DsbatchError as error:
        _fail(str(error), error.exit_code)
    except Exception as error:
        if is_out_of_memory(error):
            _run_out(OutOfMemoryError(f"A rank ran out of memory ({one_line(error)})."))
        if _PEER_GONE.search(str(error)):
            # This is only a symptom, so let the rank that failed report first.
            time.sleep(3 * _GRACE_SECONDS)
            _fail("Another rank has ended, or cannot be reached. Its own output has the cause.", 1)
        _fail(traceback.format_exc().rstrip(), 1)


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _run_out(error: OutOfMemoryError) -> NoReturn:
    if FAILURE_VARIABLE in os.environ:
        _fail(error.cause, OUT_OF_MEMORY_EXIT)
    _fail(str(error), 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    if report := os.environ.get(FAILURE_VARIABLE):
        with suppress(OSError), Path(report).open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(message)
    else:
        # A launcher ends all ranks once one has failed. So each waits longer than the local rank before it,
        # and only the first prints its message.
        time.sleep(_GRACE_SECONDS * local_rank())
        say(message, "red", stderr=True)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_code)  # A clean shutdown would wait for the other ranks.


def _follow_starters() -> None:
    """End this rank when its launcher has exited. The outer `deepspeed` process forwards no signal."""
    try:
        starters = [process for process in psutil.Process().parents()[:2] if _is_launcher(process)]
        owners = [psutil.Process(int(owner))] if (owner := os.environ.get(OWNER_VARIABLE)) else []
        while all(map(is_alive, starters + owners)):
            time.sleep(0.5)
        # The launcher most likely got a SIGTERM. Passing that on lets a training rank save first.
        if not owners:
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(_SAVE_SECONDS)
    except psutil.NoSuchProcess:
        pass
    except psutil.AccessDenied:
        return
    os._exit(1)


def _is_launcher(process: psutil.Process) -> bool:
    with suppress(psutil.AccessDenied):
        names = [Path(word).name for word in process.cmdline()[:4]]
        is_python = bool(names) and names[0].lower().startswith("python")
        return is_python and any(
            name in ("deepspeed", "ds") or "deepspeed.launcher" in name for name in names
        )
    return False

"""How a rank exits: with one error message for all ranks, and as soon as its launcher has exited."""

import errno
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
from dsbatch.errors import (
    DsbatchError,
    LoaderWorkerError,
    OutOfMemoryError,
    UnreadableError,
    from_os_error,
    is_out_of_memory,
    one_line,
)
from dsbatch.terminal import say

_GRACE_SECONDS = 4
_SAVE_SECONDS = 25
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|remote process exited")
_COLLECTIVES = ("torch.distributed", "deepspeed.comm", "deepspeed.runtime", "dsbatch.device")
_WORKER_GONE = re.compile(r"DataLoader worker \(pid \d+\) (?:is killed by|exited unexpectedly with) ([^.]*)")
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.ELOOP)


@contextmanager
def as_rank() -> Iterator[None]:
    # Python's own SIGINT handler runs only after a collective returns, which never happens if a peer has
    # died.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(
        signal.SIG_UNBLOCK, [signal.SIGINT]
    )  # dsbatch's commands block it in the launcher.
    threading.Thread(target=_follow_starters, daemon=True).start()
    try:
        yield
    except OutOfMemoryError as error:
        _run_out(error)
    except LoaderWorkerError as error:
        _fail(f"{_own_name()}: {error}", 1)
    except DsbatchError as error:
        _fail(str(error), error.exit_code)
    except SystemExit as error:
        _fail(f"{_own_name()} called sys.exit({error.code!r}):\n{traceback.format_exc().rstrip()}", 1)
    except Exception as error:
        _explain(error)


def _explain(error: Exception) -> NoReturn:
    if is_out_of_memory(error):
        _run_out(OutOfMemoryError(f"A rank ran out of memory ({one_line(error)})."))
    if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
        _fail(f"{_own_name()}: {from_os_error(error)}", UnreadableError.exit_code)
    if worker := _WORKER_GONE.match(str(error)):  # PyTorch's SIGCHLD handler raises this anywhere.
        _fail(f"{_own_name()}: {LoaderWorkerError(worker[1])}", 1)
    if "loss scale already at minimum" in str(error):
        _fail(
            "The run has diverged: its fp16 gradients overflow even at the lowest loss scale. "
            "Lower the learning rate, or use bf16.",
            1,
        )
    if _is_peer_gone(error):
        time.sleep(3 * _GRACE_SECONDS)  # This is only a symptom, so let the rank that failed report first.
        _fail(f"Another rank has ended, or cannot be reached. {_own_name()} saw: {one_line(error)}.", 1)
    _fail(f"{_own_name()} failed:\n{traceback.format_exc().rstrip()}", 1)


def _is_peer_gone(error: Exception) -> bool:
    """A dataset or a model can lose a connection too, so the error must come from a collective."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_from_collective = modules[-1].startswith((*_COLLECTIVES, "torch.autograd"))
    return isinstance(error, RuntimeError) and is_from_collective and bool(_PEER_GONE.search(str(error)))


def _own_name() -> str:
    return f"Rank {os.environ.get('RANK', 0)}"


def is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _run_out(error: OutOfMemoryError) -> NoReturn:
    if FAILURE_VARIABLE in os.environ:
        _fail(error.cause, OUT_OF_MEMORY_EXIT)
    _fail(str(error), 1)


def _fail(message: str, exit_code: int) -> NoReturn:
    if not _leave_for_the_command(message):
        # A launcher ends all ranks once one has failed. So each waits longer than the local rank before it,
        # and only the first prints its message.
        time.sleep(_GRACE_SECONDS * local_rank())
        say(message, "red", stderr=True)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(exit_code)  # A clean shutdown would wait for the other ranks.


def _leave_for_the_command(message: str) -> bool:
    """False if no dsbatch command started the ranks, or if the disk is too full for the message."""
    if not (report := os.environ.get(FAILURE_VARIABLE)):
        return False
    try:
        with Path(report).open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(message)
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True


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

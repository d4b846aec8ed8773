"""Saying what a rank is doing when it seems to hang. It only warns, as the work may just be slow."""

import os
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from dsbatch.errors import SettingError
from dsbatch.terminal import say

VARIABLE = "DSBATCH_HANG_SECONDS"
_DEFAULT_SECONDS = 60
_SLOWDOWN = 10
"""Work that usually takes long is reported only when it takes this many times as long."""
_FRAMEWORKS = {"dsbatch", "deepspeed", "megatron"}


@dataclass
class _Work:
    rank: int
    activity: str
    thread: int
    started_at: float
    patience_seconds: float


_running: list[_Work] = []


@contextmanager
def watching(rank: int, activity: str, usual_seconds: float = 0) -> Iterator[None]:
    """Warn if the block is slow, and again each time that its duration doubles."""
    patience = max(_start(), _SLOWDOWN * usual_seconds)
    _running.append(_Work(rank, activity, threading.get_ident(), time.monotonic(), patience))
    try:
        yield
    finally:
        _running.pop()


@cache
def _start() -> int:
    text = os.environ.get(VARIABLE) or str(_DEFAULT_SECONDS)
    if not (text.isdecimal() and len(text) < 10 and int(text)):
        raise SettingError(f"{VARIABLE} is {text}. Give a whole number of seconds from 1 up.")
    threading.Thread(target=_watch, name="dsbatch watchdog", daemon=True).start()
    return int(text)


def _watch() -> None:
    while True:
        time.sleep(1)
        for work in _running[-1:]:
            if (seconds := time.monotonic() - work.started_at) > work.patience_seconds:
                work.patience_seconds *= 2
                stack = traceback.extract_stack(sys._current_frames().get(work.thread))
                if doing := _doing(stack, speaks_for_waiting_ranks=work.rank == 0):
                    message = f"Rank {work.rank} has spent {seconds:.0f} s {work.activity}, and {doing}."
                    say(f"warning: {message}", "yellow", stderr=True)


def _doing(stack: traceback.StackSummary, *, speaks_for_waiting_ranks: bool) -> str | None:
    """None for a rank that may only be waiting for the others, of which there can be thousands."""
    callers = [frame for frame in stack if _package_of(frame) not in ("torch", "python")]
    last = (callers or stack)[-1]
    place = f"{last.name} ({last.filename}:{last.lineno})"
    if any(_package_of(frame) == "dsbatch" and Path(frame.filename).parent.name == "data" for frame in stack):
        has_workers = any(frame.name == "_try_get_data" for frame in stack)
        return "is waiting for its loader workers" if has_workers else f"is reading its dataset, in {place}"
    if _package_of(last) not in _FRAMEWORKS and "distributed" not in Path(stack[-1].filename).parts:
        return f"is running {place}"
    return f"is in {place}, where it may be waiting for another rank" if speaks_for_waiting_ranks else None


def _package_of(frame: traceback.FrameSummary) -> str:
    path = Path(frame.filename)
    for name in ("torch", *_FRAMEWORKS):
        if any(path.is_relative_to(folder) for folder in getattr(sys.modules.get(name), "__path__", ())):
            return name
    is_standard = path.is_relative_to(sysconfig.get_path("stdlib")) and "site-packages" not in path.parts
    return "python" if is_standard else ""

"""SIGTERM and Ctrl-C as requests to save and stop, which all ranks act on between the same two steps."""

import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil

from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.train.shutdown import is_alive

_PEER_GRACE_SECONDS = 2  # For the launcher to see which rank ended first.


@contextmanager
def stopping_on_signals(request_stop: Callable[[], None]) -> Iterator[None]:
    """Call `request_stop` on a SIGTERM or the first SIGINT. Enter it on all ranks."""

    def on_interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        request_stop()

    done = threading.Event()
    threading.Thread(target=_end_with, args=(_local_peers(), done), daemon=True).start()
    usual = {
        signal.SIGTERM: signal.signal(signal.SIGTERM, lambda *_: request_stop()),
        signal.SIGINT: signal.signal(signal.SIGINT, on_interrupt),
    }
    try:
        yield
    finally:
        done.set()
        for number, handler in usual.items():
            signal.signal(number, handler)


def _local_peers() -> list[psutil.Process]:
    host, peers = socket.gethostname(), []
    for other, pid, born in world().gather_objects((host, os.getpid(), psutil.Process().create_time())):
        with suppress(psutil.Error):
            if other == host and abs(psutil.Process(pid).create_time() - born) < 2:
                peers.append(psutil.Process(pid))
    return peers


def _end_with(peers: list[psutil.Process], done: threading.Event) -> None:
    """Exit when a peer on this machine dies.

    With the handler installed, the launcher's SIGTERM would not end a rank that waits for that peer in a
    collective.
    """
    while not done.wait(0.5):
        if not all(map(is_alive, peers)) and not done.wait(_PEER_GRACE_SECONDS):
            os._exit(1)

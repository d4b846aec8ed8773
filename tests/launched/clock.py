"""A clock that the tests control, so that no decision of a rank depends on the machine's speed or load.

It moves when a model or a dataset calls `spend`, and by a tick at each reading. Each process has its own, so
the time that a rank waits for another does not count. The fork server installs it.
"""

import time

_TICK_SECONDS = 1e-5
_seconds = None


def install():
    global _seconds
    _seconds = 0.0
    time.perf_counter = read


def read():
    global _seconds
    _seconds += _TICK_SECONDS
    return _seconds


def spend(seconds):
    """Without the clock, as on real GPUs, it sleeps."""
    global _seconds
    if _seconds is None:
        time.sleep(seconds)
    else:
        _seconds += seconds

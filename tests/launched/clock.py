"""A clock that the tests control, so that no decision of a rank depends on the machine's speed or load.

It moves when a model or a dataset calls `spend`, and by a tick at each reading. Each process has its own. A
pipeline stage also waits for the tensors that it receives. The fork server installs it.
"""

import mmap
import os
import time
from collections import Counter

_TICK_SECONDS = 1e-5
_MOST_RANKS = 8
_KEPT_SENDS = 1024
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


def share_between_stages():
    """Call it before the ranks are forked, as they tell each other the time of each send in shared memory."""
    from deepspeed.runtime.pipe import p2p

    shape = _MOST_RANKS, _MOST_RANKS, _KEPT_SENDS
    sent_at = memoryview(mmap.mmap(-1, 8 * _MOST_RANKS**2 * _KEPT_SENDS)).cast("d", shape)
    counts = Counter()
    send, recv = p2p.send, p2p.recv

    def next_slot(sender, receiver):
        counts[sender, receiver] += 1
        return sender, receiver, counts[sender, receiver] % _KEPT_SENDS

    def timed_send(tensor, stage, async_op=False):
        sent_at[next_slot(int(os.environ["RANK"]), p2p._grid.stage_to_global(stage))] = _seconds
        return send(tensor, stage, async_op)

    def timed_recv(tensor, stage, async_op=False):
        result = recv(tensor, stage, async_op)
        spend(
            max(0, sent_at[next_slot(p2p._grid.stage_to_global(stage), int(os.environ["RANK"]))] - _seconds)
        )
        return result

    p2p.send, p2p.recv = timed_send, timed_recv

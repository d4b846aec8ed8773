"""When each stage finishes its last backward pass under DeepSpeed's `TrainSchedule`.

The schedule runs in ticks. In each, a stage first exchanges tensors with one neighbour, which blocks both,
and then runs one forward or backward. With three stages and three micro-batches:

    tick     0   1   2   3   4   5   6   7   8   9
    stage 0  F0      F1      F2  B0      B1      B2
    stage 1      F0      F1  B0  F2  B1      B2
    stage 2          F0  B0  F1  B1  F2  B2
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_SIMULATED = 128
"""At most this many micro-batches are simulated, or twice the stages if that is more.

Each further micro-batch adds the slowest stage's time for one micro-batch.
"""


def ticks(stages: int, accumulation: int) -> int:
    """The number of ticks that are simulated."""
    return 2 * (min(accumulation, max(_SIMULATED, 2 * stages)) + stages - 1)


def finish_seconds(forward: Floats, backward: Floats, send: Floats, accumulation: int) -> Floats:
    """Each stage's finish time. Rows are stages, and columns are pipelines to simulate side by side.

    `send[s]` is the time for one tensor, either way, between stage s and the next.
    """
    stages = len(forward)
    count = ticks(stages, accumulation) // 2 - stages + 1
    clock = np.zeros_like(forward)
    for tick in range(2 * (count + stages - 1)):
        ahead = _working(tick - 2 * (count - 1), tick, stages - 1)
        back = _working(2 * stages - 1 - tick, 2 * (stages + count) - 3 - tick, stages - 1)
        for passing, side in ((ahead, 0), (back, 1)):
            # A forward pass waits for the stage before it, and a backward pass for the one after.
            first, last = passing.start - 1 + side, min(passing.stop - 1 + side, stages - 1)
            first += 2 * (first < 0)
            if first < last:
                left, right = clock[first:last:2], clock[first + 1 : last + 1 : 2]
                np.maximum(left, right, out=left)
                left += send[first:last:2]
                right[...] = left
        clock[ahead] += forward[ahead]
        clock[back] += backward[back]
    per_micro_batch = forward + backward
    per_micro_batch[:-1] += 2 * send
    per_micro_batch[1:] += 2 * send
    finish: Floats = clock + (accumulation - count) * per_micro_batch.max(axis=0)
    return finish


def _working(first: int, last: int, last_stage: int) -> slice:
    """Every second stage from `first` to `last`, as far as those exist."""
    return slice(first if first >= 0 else first % 2, max(0, min(last, last_stage) + 1), 2)

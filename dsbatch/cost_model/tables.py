"""Tables with a figure for each range of layers that a stage could have.

A table is made for some `Positions`. It has the figure for the layers `positions[i]:positions[j]` in row `i`
and column `j`, so its size does not depend on the number of layers between them.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from dsbatch.cost_model.schedule import Floats

Positions = NDArray[np.int64]
"""Where a stage may start or stop, in order. The first is 0, and the last is the number of layers."""


def running(values: Any) -> Floats:
    """The sum of the layers' values before each layer, and after the last."""
    return np.concatenate([[0.0], np.cumsum(values, dtype=np.float64)])


def spans(totals: Floats) -> Floats:
    """The table of sums, from the running total at each position."""
    return totals - totals[:, None]


def highest(values: Floats, positions: Positions) -> Floats:
    """The table of the largest of the layers' values."""
    between = np.maximum.reduceat(values, positions[:-1])
    spread = np.where(positions > positions[:, None], np.append(0.0, between), values.min())
    table: Floats = np.maximum.accumulate(spread, axis=1)
    return table

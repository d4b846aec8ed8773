"""A scatter plot in characters, which needs no colour to be read."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from rich.text import Text

_LABEL_WIDTH = 9


@dataclass(frozen=True)
class PlotPoint:
    x: float
    y: float
    symbol: str
    style: str = ""
    length: float = 0
    """How far the mark extends to the right, in units of x."""


def scatter(
    marks: Sequence[PlotPoint],
    *,
    width: int,
    height: int,
    x_label: Callable[[float], str],
    y_label: Callable[[float], str],
) -> Text:
    """Plot the marks with labelled axes. If two fall in the same cell, the later one is drawn."""
    columns = max(10, width - _LABEL_WIDTH - 3)
    left, right = min(mark.x for mark in marks), max(mark.x + mark.length for mark in marks)
    bottom, top = min(mark.y for mark in marks), max(mark.y for mark in marks)
    rows = height if top > bottom else 1
    cells = {
        (_cell(mark.y, bottom, top, rows), column): mark
        for mark in marks
        for first, last in [[_cell(x, left, right, columns) for x in (mark.x, mark.x + mark.length)]]
        for column in range(first, max(first + 1, last))
    }

    plot = Text(no_wrap=True, overflow="crop")
    for row in reversed(range(rows)):
        is_labelled = row in (0, rows - 1) or (rows > 6 and row == rows // 2)
        label = y_label(bottom + (top - bottom) * row / max(1, rows - 1)) if is_labelled else ""
        plot.append(f"{label:>{_LABEL_WIDTH}} │", "dim")
        for column in range(1 + max((column for at, column in cells if at == row), default=-1)):
            mark = cells.get((row, column))
            plot.append(mark.symbol if mark else " ", mark.style if mark else "")
        plot.append("\n")
    plot.append(f"{'':{_LABEL_WIDTH}} └{'─' * columns}\n", "dim")
    first, last = x_label(left), x_label(right) if right > left else ""
    plot.append(f"{'':{_LABEL_WIDTH}}  {first}{last.rjust(columns - len(first))}".rstrip(), "dim")
    return plot


def _cell(value: float, low: float, high: float, cells: int) -> int:
    return round((value - low) / (high - low) * (cells - 1)) if high > low else 0

"""Printing the times of engines that took steps in turn."""

from collections.abc import Sequence
from statistics import median

from torch import distributed


def ratio(theirs: Sequence[float], ours: Sequence[float]) -> str:
    ratios = [a / b for a, b in zip(theirs, ours, strict=True)]
    return f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def report(line: str) -> None:
    if distributed.get_rank() == 0:
        print(line, flush=True)

"""The step-time breakdown as a table."""

from collections.abc import Sequence

from rich.table import Table

from dsbatch.records.step_breakdown import PARTS, Breakdown
from dsbatch.reports.tables import table

_MAX_RANKS = 32


def breakdown_table(breakdown: Breakdown, data_parallel: int, ranks: Sequence[int] = ()) -> Table:
    """A row per rank, in percent of the step time. With many ranks, only the least idle ones are shown."""
    rows = table("rank", "stage", *PARTS)
    for index in sorted(
        sorted(range(len(breakdown["idle"])), key=breakdown["idle"].__getitem__)[:_MAX_RANKS]
    ):
        rank, total = ranks[index] if ranks else index, sum(breakdown[part][index] for part in PARTS) or 1
        percentages = (f"{breakdown[part][index] / total:.1%}" for part in PARTS)
        rows.add_row(str(rank), str(rank // max(1, data_parallel)), *percentages)
    return rows

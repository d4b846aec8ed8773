"""Where a step's time goes, as a table."""

from rich.table import Table

from dsbatch.records.step_breakdown import PARTS, Breakdown
from dsbatch.reports.tables import table

_MOST_RANKS = 32


def breakdown_table(split: Breakdown, data_parallel: int) -> Table:
    """Of many ranks, those that are least idle."""
    rows = table("rank", "stage", *PARTS)
    for rank in sorted(sorted(range(len(split["idle"])), key=split["idle"].__getitem__)[:_MOST_RANKS]):
        total = sum(split[part][rank] for part in PARTS) or 1
        shares = (f"{split[part][rank] / total:.1%}" for part in PARTS)
        rows.add_row(str(rank), str(rank // max(1, data_parallel)), *shares)
    return rows

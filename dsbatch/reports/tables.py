"""The style of all tables."""

from rich import box
from rich.table import Table


def table(*headings: str, text_columns: tuple[str, ...] = ()) -> Table:
    """An empty table whose columns are right-aligned, except for the `text_columns`."""
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        made.add_column(heading, justify="left" if heading in text_columns else "right", overflow="fold")
    return made


def speed(samples_per_second: float) -> str:
    return f"{samples_per_second:.0f}" if abs(samples_per_second) >= 100 else f"{samples_per_second:.3g}"

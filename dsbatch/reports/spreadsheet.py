"""`report --csv`: a row for each candidate or step."""

import csv
import json
import re
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, TextIO

from dsbatch.reports.directories import Report
from dsbatch.reports.run import RunReport

# Text that a spreadsheet would evaluate as a formula: at the start of a cell, or after a character such as a
# semicolon, which some spreadsheets treat as the start of a new cell.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def write_csv(reports: Sequence[Report], file: TextIO) -> None:
    """It goes over the rows twice, first to find the columns, because a run's may not fit in memory."""
    columns = dict.fromkeys(
        chain(["directory", "kind"], (name for row in _all_rows(reports) for name in row))
    )
    writer = csv.DictWriter(file, list(columns))
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in _all_rows(reports))


def _all_rows(reports: Sequence[Report]) -> Iterator[dict[str, Any]]:
    return chain.from_iterable(map(_rows, reports))


def _rows(report: Report) -> Iterator[dict[str, Any]]:
    about = {"directory": str(report.directory), "kind": report.as_dict()["kind"]}
    listed = (
        map(vars, report.steps())
        if isinstance(report, RunReport)
        else (each.as_dict() for each in report.candidates)
    )
    for fields in listed:
        row = about | {
            name: value for name, value in fields.items() if value is not None and name != "split_seconds"
        }
        if seconds := row.get("seconds") or row.get("seconds_per_step"):
            row["samples_per_second"] = row.get("samples", row["global_batch"]) / seconds
        if row.get("peak_bytes"):
            row["highest_peak_bytes"] = max(row["peak_bytes"])
        yield row


def _cell(value: Any) -> Any:
    if isinstance(value, int | float):
        return value
    if isinstance(value, list) and value:
        return json.dumps(value)  # It starts with a bracket, and holds only numbers.
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) if value else ""
    return _FORMULA.sub(r"\1'", text.replace("\0", ""))

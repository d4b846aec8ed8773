"""`report --csv`: a row for each candidate or step."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from dsbatch.reports.directories import Report
from dsbatch.reports.run import RunReport

# Text that a spreadsheet would evaluate as a formula: at the start of a cell, or after a character such as a
# semicolon, which some spreadsheets treat as the start of a new cell.
_FORMULA = re.compile(r"(^|[;\t\r\n])(?=[\s\"]*[=+\-@\uff1d\uff0b\uff0d\uff20])")


def csv_of(reports: Sequence[Report]) -> str:
    rows = [
        {name: _cell(value) for name, value in row.items()} for report in reports for row in _rows(report)
    ]
    text = io.StringIO()
    writer = csv.DictWriter(
        text, list(dict.fromkeys(["directory", "kind", *(name for row in rows for name in row)]))
    )
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _rows(report: Report) -> Iterator[dict[str, Any]]:
    about = {"directory": str(report.directory), "kind": report.as_dict()["kind"]}
    listed = (
        map(vars, report.steps)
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
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) if value else ""
    return _FORMULA.sub(r"\1'", text.replace("\0", ""))

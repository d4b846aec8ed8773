"""`dsbatch report`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from dsbatch.cli.options import AsJson, print_json
from dsbatch.errors import UnreadableError
from dsbatch.files import write_atomically
from dsbatch.reports.directories import RECORDS, Report, reports_of
from dsbatch.reports.page.writing import page_of
from dsbatch.reports.spreadsheet import csv_of
from dsbatch.terminal import console, say

_MAX_PLOT_WIDTH = 100


def report(
    directories: Annotated[
        list[Path],
        Argument(metavar="DIR...", help="The output directory of a run, sweep, plan or tuning study."),
    ],
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write an HTML report that works offline.")
    ] = None,
    csv: Annotated[
        Path | None, Option(metavar="FILE", help="Write a CSV file with a row for each candidate or step.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show the Pareto front of speed and memory, or the timeline of a run."""
    reports = [found for directory in directories for found in reports_of(directory)]
    for path, write in ((html, page_of), (csv, csv_of)):
        if path and path.name in RECORDS:
            raise UnreadableError(f"{path} has the name of one of dsbatch's record files. Choose another.")
        if str(path) == "-" and not as_json:
            sys.stdout.buffer.write(write(reports).encode(errors="replace"))
        elif path:
            write_atomically(path, write(reports).encode(errors="replace"))
            say(f"Wrote {path}.", stderr=True)
    if as_json:
        documents = [each.as_dict() for each in reports]
        print_json(documents[0] if len(documents) == 1 else documents)
        return
    for number, each in enumerate(reports) if not html and not csv else ():
        if number:
            print()
        show(each)


def show(report: Report) -> None:
    out = console()
    for part in report.render(min(out.width, _MAX_PLOT_WIDTH)):
        out.print(part)

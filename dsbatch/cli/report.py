"""`dsbatch report`."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, TextIO

from typer import Argument, Option

from dsbatch.cli.options import AsJson
from dsbatch.errors import UnreadableError
from dsbatch.files import is_within, replacing
from dsbatch.records.names import RECORDS
from dsbatch.records.ownership import check_export
from dsbatch.reports.directories import Report, reports_of
from dsbatch.reports.json_document import json_pieces
from dsbatch.reports.page.writing import page_of
from dsbatch.reports.spreadsheet import write_csv
from dsbatch.terminal import console, say

_MAX_PLOT_WIDTH = 100
_EARLIER_REPORT = re.compile(rb"\A(\Z|directory,kind\b)|<title>dsbatch report</title>")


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
    overwrite: Annotated[
        bool, Option("--overwrite", help="Let --html or --csv replace a file that is not an earlier report.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the Pareto front of speed and memory, or the timeline of a run."""
    if html and csv and str(html) != "-" and is_within(html, csv):
        raise UnreadableError(f"--html and --csv both name {html}. Give each its own file.")
    for path in filter(None, (html, csv)):
        _check_target(path, overwrite)
    reports = [found for directory in directories for found in reports_of(directory)]
    if html:
        with _opened(html, as_json) as file:
            file.write(page_of(reports))
    if csv:
        with _opened(csv, as_json) as file:
            write_csv(reports, file)
    if as_json:
        sys.stdout.writelines(json_pieces(reports))
        return
    for number, each in enumerate(reports) if not html and not csv else ():
        if number:
            print()
        show(each)


def _check_target(path: Path, overwrite: bool) -> None:
    if path.name in RECORDS:
        raise UnreadableError(f"{path} has the name of one of dsbatch's record files. Choose another.")
    check_export(path)
    if path.is_file() and not overwrite:
        with path.open("rb") as file:
            if not _EARLIER_REPORT.search(file.read(1024)):
                raise UnreadableError(
                    f"{path} is not an earlier report. Choose another name, or replace it with --overwrite."
                )


@contextmanager
def _opened(path: Path, as_json: bool) -> Iterator[TextIO]:
    if str(path) == "-" and not as_json:
        with open(
            sys.stdout.fileno(), "w", encoding="utf-8", errors="replace", newline="", closefd=False
        ) as file:
            yield file
        return
    with (
        replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace", newline="") as file,
    ):
        yield file
    say(f"Wrote {path}.", stderr=True)


def show(report: Report) -> None:
    out = console()
    for part in report.render(min(out.width, _MAX_PLOT_WIDTH)):
        out.print(part)

"""`dsbatch report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from dsbatch import records
from dsbatch.cli.options import AsJson, print_json
from dsbatch.errors import UnreadableError
from dsbatch.reports.layouts import LayoutReport
from dsbatch.reports.run import RunReport
from dsbatch.reports.sweep import SweepReport
from dsbatch.reports.tuning import TuningReport
from dsbatch.terminal import console

_WIDEST_PLOT = 100
_KINDS: dict[str, type[SweepReport | LayoutReport]] = {"estimate": LayoutReport, "tuning": TuningReport}
Report = SweepReport | LayoutReport | RunReport


def report(
    directories: Annotated[list[Path], Argument(metavar="DIR...", help="A sweep's or a run's directory.")],
    as_json: AsJson = False,
) -> None:
    """Show the Pareto front of a sweep, or the timeline of a run."""
    reports = [found for directory in directories for found in _read(directory)]
    if as_json:
        documents = [each.as_dict() for each in reports]
        print_json(documents[0] if len(documents) == 1 else documents)
        return
    for number, each in enumerate(reports):
        if number:
            print()
        show(each)


def show(report: Report) -> None:
    out = console()
    for part in report.render(min(out.width, _WIDEST_PLOT)):
        out.print(part)


def _read(directory: Path) -> list[Report]:
    if directory.name in (records.CANDIDATES, records.STEPS, records.SUMMARY):
        directory = directory.parent
    found: list[Report] = []
    try:
        if (directory / records.CANDIDATES).exists():
            candidates, about = records.read_candidates(directory)
            kind = _KINDS.get(str(about.get("kind")), SweepReport)
            found.append(kind.of(directory, candidates, about))
        if (directory / records.STEPS).exists():
            found.append(RunReport.read(directory))
    except OSError as error:
        raise UnreadableError(f"Cannot read {directory}: {error.strerror}.") from error
    if not found:
        raise UnreadableError(
            f"{directory} has no {records.CANDIDATES} and no {records.STEPS}. "
            "Give the -o of a sweep, or the output_dir of a run."
        )
    return found

"""From a directory to the reports on what it holds."""

from pathlib import Path

from dsbatch import records
from dsbatch.errors import UnreadableError
from dsbatch.reports.layouts import LayoutReport
from dsbatch.reports.run import RunReport
from dsbatch.reports.sweep import SweepReport
from dsbatch.reports.tuning import TuningReport

Report = SweepReport | LayoutReport | RunReport
RECORDS = (records.CANDIDATES, records.STEPS, records.SUMMARY)
_KINDS: dict[str, type[SweepReport | LayoutReport]] = {"estimate": LayoutReport, "tuning": TuningReport}


def reports_of(directory: Path) -> list[Report]:
    if directory.name in RECORDS:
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

"""Choosing the reports for the records in a directory."""

from pathlib import Path

from dsbatch.errors import UnreadableError
from dsbatch.fit.hugging_face.record import KIND as FIT_KIND
from dsbatch.records.candidates import read_candidates
from dsbatch.records.names import CANDIDATES_FILE, STEPS_FILE, records_folder
from dsbatch.reports.fit import FitReport
from dsbatch.reports.layouts import LayoutReport
from dsbatch.reports.run import RunReport
from dsbatch.reports.sweep import SweepReport
from dsbatch.reports.tuning import TuningReport

Report = SweepReport | LayoutReport | FitReport | RunReport
_KINDS: dict[str, type[SweepReport | LayoutReport | FitReport]] = {
    "estimate": LayoutReport,
    "tuning": TuningReport,
    FIT_KIND: FitReport,
}


def reports_of(directory: Path) -> list[Report]:
    directory = records_folder(directory)
    found: list[Report] = []
    try:
        if (directory / CANDIDATES_FILE).exists():
            candidates, about = read_candidates(directory)
            kind = _KINDS.get(str(about.get("kind")), SweepReport)
            found.append(kind.of(directory, candidates, about))
        if (directory / STEPS_FILE).exists():
            found.append(RunReport.read(directory))
    except OSError as error:
        raise UnreadableError(f"Cannot read {directory}: {error.strerror}.") from error
    if not found:
        raise UnreadableError(
            f"{directory} has no {CANDIDATES_FILE} and no {STEPS_FILE}. "
            "Give the -o of a sweep, or the output_dir of a run."
        )
    return found

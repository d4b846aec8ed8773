"""The Pareto summary of a sweep."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from dsbatch import records
from dsbatch.jobs.document import lookup
from dsbatch.planning.pareto import choose, mark_front
from dsbatch.records import Candidate
from dsbatch.reports.plot import Mark, scatter
from dsbatch.reports.tables import speed, table
from dsbatch.terminal import plain
from dsbatch.units import counted, format_bytes

_CHOICES = ("fastest", "leanest", "recommended")


@dataclass(frozen=True)
class SweepReport:
    directory: Path
    candidates: list[Candidate]
    about: dict[str, Any]

    @classmethod
    def read(cls, directory: Path) -> "SweepReport":
        candidates, about = records.read_candidates(directory)
        return cls(directory, mark_front(candidates), about)

    @property
    def choices(self) -> dict[str, Candidate]:
        chosen = choose(self.candidates)
        return {name: getattr(chosen, name) for name in _CHOICES} if chosen else {}

    def as_dict(self) -> dict[str, Any]:
        return {
            "kind": "sweep",
            "directory": str(self.directory),
            "candidates": [candidate.as_dict() for candidate in self.candidates],
            **dict.fromkeys(_CHOICES),
            **{name: candidate.as_dict() for name, candidate in self.choices.items()},
        }

    def render(self, width: int) -> Iterator[RenderableType]:
        known = [candidate for candidate in self.candidates if candidate.has_figures]
        yield plain(self._title(known), "bold")
        if self.about.get("pending"):
            yield plain(
                f"{self.about['pending']} more are still to be measured: run the sweep again.", "yellow"
            )
        if known:
            yield from ("", self._table(known), "", "samples/s against the highest rank's peak memory")
            yield self._plot(known, width)
            yield plain("● on the Pareto front: no other is both faster and leaner   ○ beaten", "dim")
            yield ""
            for name, candidate in self.choices.items():
                line = f"{name.capitalize() + ':':13}{describe(candidate)}: {figures(candidate)}"
                yield plain(line, "bold green" if name == "recommended" else "")
            if self.choices:
                yield plain("The recommended one is the leanest within 5% of the fastest.", "dim")
            else:
                yield plain("None fits the job's memory budget.", "red")
        for candidate in self.candidates:
            if not candidate.has_figures:
                cause = (candidate.error or "no figures").strip().rpartition("\n")[2]
                yield plain(f"Failed: {describe(candidate)}. {cause}", "red")

    def _title(self, known: list[Candidate]) -> str:
        measured = sum(candidate.measured for candidate in known)
        counts = {"measured": measured, "predicted": len(known) - measured}
        counts["failed"] = len(self.candidates) - len(known)
        title = f"{self.directory}: " + (
            ", ".join(f"{n} {what}" for what, n in counts.items() if n) or "empty"
        )
        model, gpus = lookup(self.about, "job", "dsbatch", "model"), self.about.get("gpus")
        if model and isinstance(gpus, int):
            title += f"; {model} on {counted(gpus, str(self.about.get('device')).upper() + ' rank')}"
        return title

    def _table(self, known: list[Candidate]) -> Table:
        headings = ("", "stages", "cuts", "global", "micro", "accum", "samples/s", "peak", " ")
        rows = table(*headings, text_columns=("", "cuts", " "))
        choices, is_mixed = self.choices, len({candidate.measured for candidate in known}) > 1
        for candidate in sorted(known, key=lambda candidate: -candidate.samples_per_second):
            remarks = [name for name, chosen in choices.items() if chosen is candidate]
            remarks += [] if candidate.fits else ["over budget"]
            remarks += ["predicted"] if is_mixed and not candidate.measured else []
            rows.add_row(
                "●" if candidate.pareto else "○",
                str(candidate.stages),
                ",".join(map(str, candidate.cuts or "-")),
                str(candidate.global_batch),
                str(candidate.micro_batch),
                str(candidate.accumulation or "-"),
                speed(candidate.samples_per_second),
                format_bytes(candidate.highest_peak_bytes),
                ", ".join(remarks),
                style="green" if candidate.pareto else "",
            )
        return rows

    def _plot(self, known: list[Candidate], width: int) -> RenderableType:
        marks = [
            Mark(
                each.highest_peak_bytes,
                each.samples_per_second,
                *(("●", "green") if each.pareto else ("○", "")),
            )
            for each in sorted(known, key=lambda candidate: candidate.pareto)
        ]
        return scatter(marks, width=width, height=9, x_label=format_bytes, y_label=speed)


def describe(candidate: Candidate) -> str:
    stages = counted(candidate.stages, "stage")
    return f"{stages}, global {candidate.global_batch}, micro {candidate.micro_batch}"


def figures(candidate: Candidate) -> str:
    return f"{speed(candidate.samples_per_second)} samples/s, {format_bytes(candidate.highest_peak_bytes)}"

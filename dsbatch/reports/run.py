"""The timeline of a run: memory, budget and sizes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from rich.console import RenderableType
from rich.table import Table

from dsbatch.jobs.document import lookup
from dsbatch.records.run import Step, read_steps, read_summary, summary_of
from dsbatch.reports.plot import PlotPoint, scatter
from dsbatch.reports.step_breakdown import breakdown_table
from dsbatch.reports.tables import speed, table
from dsbatch.terminal import plain
from dsbatch.units import counted, format_bytes

_MAX_ROWS = 40


@dataclass(frozen=True)
class RunReport:
    directory: Path
    steps: list[Step]
    summary: dict[str, Any] | None
    """None if the run has not finished."""

    @classmethod
    def read(cls, directory: Path) -> "RunReport":
        return cls(directory, read_steps(directory), read_summary(directory))

    def as_dict(self) -> dict[str, Any]:
        steps = [vars(step) for step in self.steps]
        return {"kind": "run", "directory": str(self.directory), "summary": self.summary, "steps": steps}

    def render(self, width: int) -> Iterator[RenderableType]:
        yield plain(self.title, "bold")
        if not self.steps:
            return
        yield from (
            "",
            *self._memory(width),
            "",
            "micro-batch by step",
            self._sizes(width),
            "",
            self._table(),
        )
        if breakdown := summary_of(self.steps)["split_seconds"]:
            yield from (
                "",
                "step-time breakdown",
                breakdown_table(breakdown, self.steps[-1].data_parallel),
                "",
            )
        if over := [step.step for step in self.steps if _peak(step) > _budget(step)]:
            listed = ", ".join(map(str, over[:8])) + (", …" if len(over) > 8 else "")
            yield plain(f"{counted(len(over), 'step')} exceeded the budget: {listed}.", "yellow")
        else:
            yield "No step exceeded the budget."
        if any(step.change for step in self.steps):
            yield from (plain(note, "dim") for note in lookup(self.summary, "notes", default=[]))

    @property
    def title(self) -> str:
        model = lookup(self.summary, "job", "dsbatch", "model")
        facts = [str(model)] * bool(model) + [counted(len(self.steps), "step")]
        if self.steps:
            facts.append(f"{_speed(self.steps)} samples/s")
        if self.summary is None:
            facts.append("not finished")
        elif (accuracy := self.summary.get("test_accuracy")) is not None:
            facts.append(f"test accuracy {accuracy:.2%}")
        return f"{self.directory}: {', '.join(facts)} (measured)"

    def _memory(self, width: int) -> Iterator[RenderableType]:
        peaks = [PlotPoint(step.step, _peak(step), "●", "cyan", 1) for step in self.steps]
        low, high = min(mark.y for mark in peaks), max(mark.y for mark in peaks)
        # A budget far above the peaks would flatten them into one line.
        ceiling = high + max(high - low, 0.2 * high)
        budgets = [
            PlotPoint(s.step, _budget(s), "─", "yellow", 1) for s in self.steps if _budget(s) <= ceiling
        ]
        hidden = " (hidden where far above the peak)" if len(budgets) < len(peaks) else ""
        yield f"memory by step: ● peak, ─ budget{hidden}"
        yield scatter(budgets + peaks, width=width, height=9, x_label=_step_label, y_label=format_bytes)

    def _sizes(self, width: int) -> RenderableType:
        marks = [
            PlotPoint(step.step, math.log2(max(1, step.micro_batch)), "█", "green", 1) for step in self.steps
        ]
        doublings = math.ceil(max(mark.y for mark in marks) - min(mark.y for mark in marks))
        return scatter(
            marks, width=width, height=doublings + 1, x_label=_step_label, y_label=lambda y: f"{2**y:.0f}"
        )

    def _table(self) -> Table:
        rows = table(
            "steps", "micro", "accum", "samples/s", "peak", "budget", "loss", "why", text_columns=("why",)
        )
        spans = [list(span) for _, span in groupby(self.steps, lambda s: (s.micro_batch, s.accumulation))]
        for number, span in enumerate(spans):
            if _MAX_ROWS // 2 <= number < len(spans) - _MAX_ROWS // 2:
                if number == _MAX_ROWS // 2:
                    rows.add_row(f"{len(spans) - _MAX_ROWS} more")
                continue
            first, last = span[0], span[-1]
            rows.add_row(
                f"{first.step}-{last.step}" if len(span) > 1 else str(first.step),
                str(first.micro_batch),
                str(first.accumulation),
                _speed(span),
                format_bytes(max(map(_peak, span))),
                format_bytes(min(map(_budget, span))),
                "-" if last.loss is None else f"{last.loss:.3f}",
                plain(lookup(first.change, "reason", default="")),
            )
        return rows


def _peak(step: Step) -> int:
    return step.fullest[0]


def _budget(step: Step) -> int:
    return step.fullest[1]


def _speed(steps: list[Step]) -> str:
    seconds = sum(step.seconds for step in steps)
    return speed(sum(step.samples for step in steps) / seconds) if seconds > 0 else "-"


def _step_label(step: float) -> str:
    return f"{step:.0f}"

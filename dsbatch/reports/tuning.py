"""The trials of a tuning study, and the gain of the best one over the user's settings."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from rich.console import RenderableType

from dsbatch.job_files.settings import describe_options
from dsbatch.records.candidates import Candidate, candidates_of
from dsbatch.reports.sweep import SweepReport
from dsbatch.reports.tables import speed, table
from dsbatch.terminal import plain
from dsbatch.tune.confirmation import gain_of, is_confirmed, own_if_usable
from dsbatch.units import counted, format_bytes


@dataclass(frozen=True)
class TuningReport(SweepReport):
    @property
    def unit(self) -> str:
        return str(self.about.get("score_unit", "samples/s"))

    @property
    def title(self) -> str:
        return (
            f"{self.directory}: {counted(len(self.candidates), 'trial')} of {self.about.get('file')} "
            f"(measured)"
        )

    @cached_property
    def choices(self) -> dict[str, Candidate]:
        choices, own = super().choices, own_if_usable(self.candidates)
        if own and (best := choices["fastest"]).trial and not is_confirmed(best, self._reruns()):
            return choices | {"recommended": own}
        return choices

    def shown(self, candidate: Candidate) -> float:
        return (candidate.metric or 0) if self.unit == "metric" else abs(candidate.merit)

    def as_dict(self) -> dict[str, Any]:
        best = self.about.get("best")
        return super().as_dict() | {
            "kind": "tuning",
            "best": str(self.directory / best) if isinstance(best, str) else None,
            "best_command": self.about.get("best_command"),
            "gain": self._gain(self.candidates),
            "confirmed_gain": self._gain(self._reruns()),
        }

    def render(self, width: int) -> Iterator[RenderableType]:
        known = [each for each in self.candidates if each.has_figures]
        yield plain(self.title, "bold")
        if known:
            yield from ("", self._trials(known))
        if (sized := [each for each in known if each.peak_bytes])[1:]:
            yield from ("", f"{self.unit} versus peak memory (maximum over ranks)", self._plot(sized, width))
            yield plain("● on the Pareto front of the metric and memory   ○ dominated", "dim")
        for each in self.candidates:
            if not each.has_figures:
                yield plain(
                    f"Trial {each.trial} failed, {describe(each)}. {each.error} See {each.log}.", "red"
                )
            elif each.excluded:
                yield plain(f"Trial {each.trial} is excluded. {each.excluded}", "yellow")
        yield from (plain(note, "yellow") for note in self._notes())
        yield ""
        yield from self._conclusion()

    def _trials(self, known: list[Candidate]) -> RenderableType:
        units = list(dict.fromkeys([self.unit, str(self.about.get("metric_unit", self.unit))]))
        rows = table("", "trial", "global", "micro", "accum", *units, "peak", " ", text_columns=("", " "))
        for each in sorted(known, key=lambda each: -each.merit):
            remarks = [
                describe_options(each.options),
                "yours" * (each.trial == 0),
                "over budget" * (not each.is_within_budget),
                "excluded" * bool(each.excluded),
            ]
            remarks += [
                name
                for name, chosen in self.choices.items()
                if chosen is each and (each.peak_bytes or name == "fastest")
            ]
            rows.add_row(
                "●" if each.pareto else "○",
                *map(str, (each.trial, each.global_batch, each.micro_batch, each.accumulation)),
                *map(speed, (self.shown(each), each.metric or 0)[: len(units)]),
                format_bytes(each.highest_peak_bytes) if each.peak_bytes else "-",
                plain(", ".join(filter(None, remarks))),
                style="green" if each.pareto else "",
            )
        return rows

    def _conclusion(self) -> Iterator[RenderableType]:
        if not (best := self.choices.get("fastest")):
            yield plain("No trial succeeded within the memory budget.", "red")
            return
        own = own_if_usable(self.candidates)
        is_refuted = own is not None and is_confirmed(best, self._reruns()) is False
        if is_refuted:
            yield plain(f"Fastest in the search: trial {best.trial}, {describe(best)}.")
        else:
            yield plain(f"Best: trial {best.trial}, {describe(best)}.", "bold green")
        gain, again = self._gain(self.candidates), self._gain(self._reruns())
        if not best.trial:
            yield "Your own settings are the best that were tried."
        elif failed := [each for each in self._reruns() if each.error]:
            yield plain(f"Trial {failed[0].trial} failed when it was run again. {failed[0].error}", "yellow")
        elif gain and again:
            verdict = "" if again > 1 else " So the gain is not confirmed."
            line = f"Gain over your settings: {gain:.2f} times, and {again:.2f} when both were run again."
            yield plain(line + verdict, "yellow" if verdict else "")
        elif gain:
            yield f"Gain over your settings: {gain:.2f} times, not yet confirmed."
        if own and is_refuted:
            yield plain(f"Keep your own settings: {describe(own)}.", "bold green")
        if isinstance(name := self.about.get("best"), str):
            number = self.about.get("best_trial", best.trial)
            yield plain(f"The file of trial {number} is {self.directory / name}.")

    def best_command(self) -> str:
        words = self.about.get("best_command")
        return shlex.join(map(str, words)) if isinstance(words, list) else ""

    def _reruns(self) -> list[Candidate]:
        return candidates_of(self.about.get("again", []), self.directory)

    def _gain(self, runs: list[Candidate]) -> float | None:
        best = self.choices.get("fastest")
        return gain_of(best, runs) if best else None


def describe(trial: Candidate) -> str:
    sizes = (
        f"micro-batch {trial.micro_batch} × accumulation {trial.accumulation}, global {trial.global_batch}"
    )
    return f"{sizes}, {describe_options(trial.options)}" if trial.options else sizes

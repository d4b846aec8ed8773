"""The estimated layouts of a Megatron script."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from dsbatch.fit.megatron.layouts import by_preference, mark_front, recommended
from dsbatch.records.candidates import Candidate, strings_of
from dsbatch.reports.tables import table
from dsbatch.terminal import plain
from dsbatch.units import GIB, format_bytes

_PARTS = ("weights", "optimizer", "activations")
_COLUMNS = ("DP", "micro", "accum", "bubble", "weights", "optim", "activ", "total")
_MAX_REASONS = 3
_WIDTH_WITH_CP = 86


@dataclass(frozen=True)
class LayoutReport:
    directory: Path
    candidates: list[Candidate]
    about: dict[str, Any]

    @classmethod
    def of(cls, directory: Path, candidates: list[Candidate], about: dict[str, Any]) -> "LayoutReport":
        return cls(directory, mark_front([each for each in candidates if each.peak_bytes]), about)

    @property
    def title(self) -> str:
        job = f"{self.about.get('script')} on {self.about.get('gpus')} GPUs"
        return f"{job}: {len(self.candidates)} valid layouts. All figures are estimates."

    def as_dict(self) -> dict[str, Any]:
        best = recommended(self.candidates)
        return {
            "kind": "estimate",
            "directory": str(self.directory),
            "notes": strings_of(self.about, "notes"),
            "uncounted_flags": strings_of(self.about, "uncounted_flags"),
            "savings": strings_of(self.about, "savings"),
            "candidates": [candidate.as_dict() for candidate in self.candidates],
            "recommended": best and best.as_dict(),
        }

    def render(self, width: int) -> Iterator[RenderableType]:
        best, ordered = recommended(self.candidates), by_preference(self.candidates)
        shown = _shown(ordered, best)
        has_cp = any((each.context_parallel or 1) > 1 for each in ordered)
        split = ("TP", "PP", "CP") if has_cp else ("TP", "PP")
        yield plain(self.title, "bold")
        is_narrow = has_cp and width < _WIDTH_WITH_CP
        chosen, over = ("best", "over") if is_narrow else ("recommended", "over budget")
        rows = table("", *split, *_COLUMNS, " ", text_columns=("", " "))
        for each in shown:
            sizes = (each.tensor_parallel, each.stages, each.context_parallel)[: len(split)]
            amounts = [*((each.parts_bytes or {}).get(part, 0) for part in _PARTS), each.highest_peak_bytes]
            objection = over if not each.is_within_budget else "excluded" if each.excluded else ""
            rows.add_row(
                "●" if each.pareto else "○",
                *map(str, (*sizes, each.data_parallel, each.micro_batch, each.accumulation)),
                f"{each.idle_share or 0:.0%}",
                *(f"{amount / GIB:.1f}" for amount in amounts),
                chosen if each is best else objection,
                style="bold green" if each is best else "dim" if objection else "",
            )
        yield from ("", rows)
        if len(shown) < len(ordered):
            more = ", and with more CP only where it needs that to fit" if has_cp else ""
            yield plain(
                f"Each TP × PP is shown at its largest micro-batch that fits{more}. --json lists all.", "dim"
            )
        yield plain("● on the Pareto front of memory and pipeline bubble   ○ dominated", "dim")
        yield plain(
            "Memory is in GiB per GPU, for the stage that needs the most. "
            "The total adds 1.5 GiB and 5% for CUDA, NCCL and fragmentation.",
            "dim",
        )
        yield ""
        if best:
            yield plain(f"Recommended: {_describe(best)}.", "bold green")
            yield plain(
                f"That is the smallest {' × '.join(split)} that fits, at its largest micro-batch.", "dim"
            )
        elif ordered:
            yield plain(self._why_none(ordered), "red")
        reasons = dict.fromkeys(each.excluded for each in ordered if each.excluded)
        yield from (plain(f"Excluded: {reason}", "yellow") for reason in [*reasons][:_MAX_REASONS])
        yield from (plain(note, "yellow") for note in strings_of(self.about, "notes"))

    def _why_none(self, ordered: list[Candidate]) -> str:
        if any(each.is_within_budget for each in ordered):
            return "No layout is recommended, as all that are within the budget are excluded."
        lean = min(ordered, key=lambda each: each.highest_peak_bytes)
        savings = "; ".join(strings_of(self.about, "savings"))
        fix = f"Use more GPUs, or lower the peak with: {savings}." if savings else "Use more GPUs."
        return f"None fits. The leanest is {_describe(lean)}. {fix}"


def _shown(ordered: list[Candidate], best: Candidate | None) -> list[Candidate]:
    """The Pareto front, and for each TP, PP and global batch the lowest CP and the lowest CP that fits.

    Each of those is at the largest micro-batch that fits, or else at the smallest.
    """

    def rank(each: Candidate) -> tuple[int, int]:
        fits = each.is_within_budget
        return each.context_parallel or 1, -each.micro_batch if fits else each.micro_batch

    chosen = {id(best), *(id(each) for each in ordered if each.pareto)}
    for pool in (ordered, [each for each in ordered if each.is_within_budget]):
        by_split = {
            (each.tensor_parallel, each.stages, each.global_batch): id(each)
            for each in sorted(pool, key=rank, reverse=True)
        }
        chosen.update(by_split.values())
    return [each for each in ordered if id(each) in chosen]


def _describe(each: Candidate) -> str:
    cp = f"CP {each.context_parallel}, " if (each.context_parallel or 1) > 1 else ""
    sizes = (
        f"TP {each.tensor_parallel}, PP {each.stages}, {cp}micro-batch {each.micro_batch}, "
        f"global batch {each.global_batch}"
    )
    return (
        f"{sizes}, "
        f"at an estimated {format_bytes(each.highest_peak_bytes)} "
        f"and a pipeline bubble of {each.idle_share or 0:.0%}"
    )

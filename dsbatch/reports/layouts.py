"""The estimated layouts of a Megatron script."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.console import RenderableType

from dsbatch.planning.megatron_layouts import by_preference, mark_front, recommended
from dsbatch.records.candidates import Candidate, notes_of
from dsbatch.reports.tables import table
from dsbatch.terminal import plain
from dsbatch.units import GIB, format_bytes

_PARTS = ("weights", "optimizer", "activations")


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
            "notes": notes_of(self.about),
            "candidates": [candidate.as_dict() for candidate in self.candidates],
            "recommended": best and best.as_dict(),
        }

    def render(self, width: int) -> Iterator[RenderableType]:
        best, ordered = recommended(self.candidates), by_preference(self.candidates)
        yield plain(self.title, "bold")
        # For each TP, PP and global batch, show the largest micro-batch that fits, or else the smallest.
        by_split = {
            (each.tensor_parallel, each.stages, each.global_batch): each
            for each in sorted(
                ordered,
                key=lambda each: (
                    each.is_within_budget,
                    each.micro_batch if each.is_within_budget else -each.micro_batch,
                ),
            )
        }
        shown = {id(each) for each in (*by_split.values(), *(each for each in ordered if each.pareto))}
        headings = (
            "",
            "TP",
            "PP",
            "DP",
            "micro",
            "accum",
            "bubble",
            "weights",
            "optim",
            "activ",
            "total",
            " ",
        )
        rows = table(*headings, text_columns=("", " "))
        for each in (each for each in ordered if id(each) in shown):
            amounts = [*((each.parts_bytes or {}).get(part, 0) for part in _PARTS), each.highest_peak_bytes]
            rows.add_row(
                "●" if each.pareto else "○",
                *map(
                    str,
                    (
                        each.tensor_parallel,
                        each.stages,
                        each.data_parallel,
                        each.micro_batch,
                        each.accumulation,
                    ),
                ),
                f"{each.idle_share or 0:.0%}",
                *(f"{amount / GIB:.1f}" for amount in amounts),
                "recommended" if each is best else "" if each.is_within_budget else "over budget",
                style="bold green" if each is best else "" if each.is_within_budget else "dim",
            )
        yield from ("", rows)
        if len(shown) < len(ordered):
            yield plain(
                "Each TP × PP is shown at its largest micro-batch that fits. --json lists all.", "dim"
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
            yield plain("That is the smallest TP × PP that fits, at its largest micro-batch.", "dim")
        elif ordered:
            lean = min(ordered, key=lambda each: each.highest_peak_bytes)
            fix = "Use more GPUs, --use-distributed-optimizer, --sequence-parallel or recomputation."
            yield plain(f"None fits. The leanest is {_describe(lean)}. {fix}", "red")
        yield from (plain(note, "yellow") for note in notes_of(self.about))


def _describe(each: Candidate) -> str:
    sizes = (
        f"TP {each.tensor_parallel}, PP {each.stages}, micro-batch {each.micro_batch}, "
        f"global batch {each.global_batch}"
    )
    return (
        f"{sizes}, "
        f"at an estimated {format_bytes(each.highest_peak_bytes)} "
        f"and a pipeline bubble of {each.idle_share or 0:.0%}"
    )

"""The outcome of `dsbatch diagnose`."""

import shlex
from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from dsbatch.diagnose.diagnosis import Diagnosis
from dsbatch.diagnose.record import VariantRun
from dsbatch.diagnose.recorded_diagnosis import RecordedDiagnosis
from dsbatch.reports.step_breakdown import breakdown_table
from dsbatch.reports.tables import speed, table
from dsbatch.terminal import plain
from dsbatch.units import counted


def render(diagnosis: Diagnosis) -> Iterator[RenderableType]:
    own = diagnosis.found.runs[0]
    yield plain(f"A step takes {own.seconds_per_step:.3g} s (measured), at {own.sizes}.", "bold")
    yield from ("", breakdown_table(own.split_seconds, own.data_parallel), "")
    rows = table("variant", "global", "micro", "samples/s", "gain", text_columns=("variant",))
    for run in diagnosis.found.runs:
        gain = f"{run.samples_per_second / own.samples_per_second:.2f}"
        rows.add_row(
            _name(run), str(run.sizes.global_batch), str(run.micro_batch), speed(run.samples_per_second), gain
        )
    yield from (rows, "")
    if (scaling := diagnosis.scaling()) and diagnosis.alone is not own:
        yield from (*_scaling(scaling), "")
    yield from map(gpu_line, diagnosis.found.gpus)
    yield from _verdict(diagnosis)


def render_recorded(diagnosis: RecordedDiagnosis) -> Iterator[RenderableType]:
    run, steps = diagnosis.run, counted(diagnosis.steps, "step")
    yield plain(f"A step takes {run.seconds_per_step:.3g} s (measured, the mean of {steps}).", "bold")
    yield from ("", breakdown_table(run.split_seconds, run.data_parallel, diagnosis.ranks), "")
    yield from _verdict(diagnosis)


def _verdict(diagnosis: Diagnosis | RecordedDiagnosis) -> Iterator[RenderableType]:
    yield from (plain(note, "yellow") for note in diagnosis.notes)
    first = diagnosis.causes[0]
    advice = first.advice
    yield plain(f"Verdict: {first.verdict}", "bold green")
    yield plain(f"Evidence: {first.evidence}")
    yield plain(f"Change: {advice.change}")
    if advice.settings:
        yield from (plain(f"  --set {shlex.quote(each)}", "cyan") for each in advice.settings)
    if advice.gain > 1:
        yield f"Expect: {advice.gain:.2f} times the speed ({'measured' if advice.measured else 'predicted'})."
    yield from (plain(f"Also: {each.evidence}", "dim") for each in diagnosis.causes[1:] if each.loss >= 0.1)


def gpu_line(gpu: dict[str, Any]) -> RenderableType:
    facts = [f"{gpu['utilisation']:.0%} busy"] if "utilisation" in gpu else []
    link, max_link = (
        [gpu.get(f"{prefix}pcie_{name}") for name in ("generation", "width")] for prefix in ("", "most_")
    )
    if all(link):
        facts.append(
            "PCIe {} x{}".format(*link)
            + (" of {} x{}".format(*max_link) if all(max_link) and max_link != link else "")
        )
    return plain(f"Rank {gpu['rank']}'s GPU: {', '.join(facts)}.")


def _scaling(scaling: dict[str, Any]) -> Iterator[RenderableType]:
    one, many = scaling["one_rank"], scaling["all_ranks"]
    rows = table("ranks", "samples/s", "s/epoch", "global batch", "updates/epoch")
    for side in (one, many):
        speeds = speed(side["samples_per_second"]), speed(side["seconds_per_epoch"])
        rows.add_row(str(side["ranks"]), *speeds, str(side["global_batch"]), str(side["updates_per_epoch"]))
    yield rows
    line = f"{counted(many['ranks'], 'rank')} are {scaling['speed_up']:.2f} times as fast as one"
    line += f": an efficiency of {scaling['efficiency']:.0%}. "
    if (growth := many["global_batch"] // one["global_batch"]) > 1:
        yield f"{line}They make the global batch {growth} times as large, so an epoch has fewer updates."
    else:
        yield f"{line}The global batch is the same, so an epoch has as many updates."


def _name(run: VariantRun) -> str:
    return {
        "own": "unchanged",
        "synthetic": "synthetic data",
        "workers": counted(run.num_workers, "loader worker"),
        "accumulated": f"accumulation {run.accumulation}",
        "recut": f"cuts {run.cuts}",
    }.get(run.kind, f"{run.kind} micro-batch")

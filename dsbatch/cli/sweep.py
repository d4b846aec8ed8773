"""`dsbatch sweep`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dsbatch.cli import options
from dsbatch.cli.report import show
from dsbatch.cost_model.grid import Lists, grid
from dsbatch.job_files.deepspeed.norm_group import ImpliedGroup
from dsbatch.job_files.job import read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.plan.sweep_command import DEFAULT_HALVINGS, Sweep
from dsbatch.records.candidates import read_candidates
from dsbatch.records.names import BEST_FILE, CANDIDATES_FILE
from dsbatch.records.ownership import OutputDirectory
from dsbatch.reports.resize import print_warnings
from dsbatch.reports.sweep import SweepReport, describe, figures
from dsbatch.terminal import say


def sweep(
    config: options.Config,
    gpus: options.Gpus,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="The directory for the results.")],
    micro_batches: options.MicroBatches = "",
    global_batches: options.GlobalBatches = "",
    stages: Annotated[str, Option(metavar="1,2", help="Stage counts to try. Default: the job's.")] = "",
    steps: options.Steps = 5,
    overrides: options.Overrides = None,
    device: options.DeviceChoice = Device.AUTO,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
) -> None:
    """Measure each combination of micro-batch, global batch and stages. Run it again to resume."""
    job = read_job(config, overrides or ())
    lists = Lists(
        options.numbers("--micro-batches", micro_batches),
        options.numbers("--global-batches", global_batches),
        options.numbers("--stages", stages),
    )
    asked = grid(job.data, gpus, lists, DEFAULT_HALVINGS)
    placement = place_ranks(gpus, device)
    with OutputDirectory(output).claimed([CANDIDATES_FILE, BEST_FILE], [config]) as claimed:
        _measure(Sweep(job, placement, claimed, steps, asked), overwrite)

    summary = SweepReport.of(output, *read_candidates(output))
    warnings = summary.batch_advice(gpus)
    implied = ImpliedGroup.of(job.data)
    if implied and summary.choices and (change := implied.change_at(summary.choices["fastest"].micro_batch)):
        warnings.append(change)
    if as_json:
        options.print_json({**summary.as_dict(), "warnings": warnings})
    else:
        show(summary)
        print_warnings(warnings, stderr=False)
        if summary.choices:
            say(f"The fastest is ready to launch: {output / BEST_FILE}")
    raise Exit(0 if summary.choices else 1)


def _measure(work: Sweep, overwrite: bool) -> None:
    if not overwrite:
        work.resume()
    pending, total, output = len(work.pending), len(work.asked), work.output.path
    if work.placement.note:
        say(work.placement.note, stderr=True)
    if pending < total:
        kept = f"{total - pending} of {total} candidates are in {output} already"
        say(f"{kept}, and are kept. --overwrite measures them again.", stderr=True)
    if pending:
        say(f"Measuring {pending}, each in a launch of its own.", stderr=True)
    for number, candidate in enumerate(work.run(), start=1):
        say(f"{number}/{pending} {describe(candidate)}: {figures(candidate)}", stderr=True)

"""`dsbatch sweep`."""

import re
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dsbatch import records
from dsbatch.cli.options import AsJson, Config, DeviceChoice, Gpus, Overrides, Overwrite, print_json
from dsbatch.cli.report import show
from dsbatch.errors import UnreadableError
from dsbatch.jobs.job import read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.measuring.sweep import Sweep, grid
from dsbatch.reports.sweep import SweepReport, describe, figures
from dsbatch.terminal import say


def sweep(
    config: Config,
    gpus: Gpus,
    output: Annotated[Path, Option("-o", "--output", metavar="DIR", help="Where the records go.")],
    micro_batches: Annotated[str, Option(metavar="8,16", help="Default: halvings of the batch.")] = "",
    global_batches: Annotated[str, Option(metavar="128,256", help="Default: the job's.")] = "",
    stages: Annotated[str, Option(metavar="1,2", help="Default: the job's.")] = "",
    steps: Annotated[int, Option(min=1, metavar="N", help="Timed steps, after two to warm up.")] = 5,
    overrides: Overrides = None,
    device: DeviceChoice = Device.AUTO,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
) -> None:
    """Measure micro-batch × global batch × stages. Run it again to resume."""
    job = read_job(config, overrides or ())
    lists = {"--micro-batches": micro_batches, "--global-batches": global_batches, "--stages": stages}
    asked = grid(job, gpus, *(_numbers(flag, text) for flag, text in lists.items()))
    placement = place_ranks(gpus, device)
    work = Sweep(job, placement, output, steps, asked)
    if not overwrite:
        work.resume()
    pending = len(work.pending)
    if placement.note:
        say(placement.note, stderr=True)
    if pending < len(asked):
        kept = f"{len(asked) - pending} of {len(asked)} candidates are in {output} already"
        say(f"{kept}, and are kept. --overwrite measures them again.", stderr=True)
    if pending:
        say(f"Measuring {pending}, each in a launch of its own.", stderr=True)
    for number, candidate in enumerate(work.run(), start=1):
        outcome = figures(candidate) if candidate.has_figures else "failed"
        say(f"{number}/{pending} {describe(candidate)}: {outcome}", stderr=True)

    summary = SweepReport.read(output)
    if as_json:
        print_json(summary.as_dict())
    else:
        show(summary)
        if summary.choices:
            say(f"The fastest is ready to launch: {output / records.BEST}")
    raise Exit(0 if summary.choices else 1)


def _numbers(flag: str, text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not all(re.fullmatch(r"[1-9][0-9]{0,8}", word) for word in words):
        raise UnreadableError(
            f"{flag} {text} is not a list of whole numbers from 1 up. Write it like 8,16,32."
        )
    return [int(word) for word in words]

"""`dsbatch verify`."""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Annotated

from typer import Exit, Option

from dsbatch.cli.options import AsJson, Config, DeviceChoice, Gpus, Overrides, print_json
from dsbatch.job_files.job import job_for, read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.reports.verification import print_verification
from dsbatch.terminal import say


def verify(
    config: Config,
    gpus: Gpus,
    steps: Annotated[
        int,
        Option(min=2, max=20, metavar="N", help="Steps to compare. The micro-batch changes after the first."),
    ] = 3,
    overrides: Overrides = None,
    device: DeviceChoice = Device.AUTO,
    as_json: AsJson = False,
) -> None:
    """Compare the launched job's losses and weight updates with the unsplit model in plain PyTorch."""
    job = job_for(read_job(config, overrides or ()), gpus)
    placement = place_ranks(gpus, device)
    say(f"{placement.note} Running {steps} steps of the job, then of the unsplit model.".strip(), stderr=True)
    with redirect_stdout(sys.stderr):  # A user's factory may print.
        from dsbatch.verify import command as verifying

        result = verifying.verify(job, placement, steps)
    if as_json:
        first = result.first_difference
        print_json({"ok": result.ok, "first_difference": first and asdict(first), **asdict(result)})
    else:
        print_verification(result)
    raise Exit(0 if result.ok else 1)

"""`dsbatch gpu-check`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from dsbatch.cli.options import AsJson, DeviceChoice, print_json
from dsbatch.gpu_check.checks import checks_named
from dsbatch.gpu_check.running import check_machine
from dsbatch.launching.devices import Device
from dsbatch.reports.gpu_check import print_gpu_report
from dsbatch.terminal import progress


def gpu_check(
    only: Annotated[str, Option(metavar="TEXT", help="Run only the checks whose name has this text.")] = "",
    is_small: Annotated[
        bool,
        Option("--small", help="Use tiny models, with no target for speed or accuracy. CPU ranks always do."),
    ] = False,
    device: DeviceChoice = Device.AUTO,
    output: Annotated[
        Path, Option("-o", "--output", metavar="FILE", help="The report. The log is written beside it.")
    ] = Path("runs/gpu-check.json"),
    as_json: AsJson = False,
) -> None:
    """Check dsbatch on this machine's GPUs, and write a report that can go into a bug report."""
    report = check_machine(checks_named(only), device, output, progress, is_small=is_small)
    if as_json:
        print_json(report.as_dict())
    else:
        print_gpu_report(report, output)
    raise Exit(0 if report.ok else 1)

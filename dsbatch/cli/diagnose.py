"""`dsbatch diagnose`."""

from dsbatch.cli.options import AsJson, Config, DeviceChoice, Gpus, Overrides, Steps, print_json
from dsbatch.jobs.job import job_for, read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.measuring import diagnose as diagnosing
from dsbatch.reports.diagnosis import render
from dsbatch.terminal import console, say


def diagnose(
    config: Config,
    gpus: Gpus,
    steps: Steps = 3,
    overrides: Overrides = None,
    device: DeviceChoice = Device.AUTO,
    as_json: AsJson = False,
) -> None:
    """Show a job's step-time breakdown and its bottleneck, and suggest what to change."""
    job = job_for(read_job(config, overrides or ()), gpus)
    placement = place_ranks(gpus, device)
    say(f"{placement.note} Timing the job and its variants, then a single rank.".strip(), stderr=True)
    diagnosis = diagnosing.diagnose(job, placement, steps)
    if as_json:
        print_json(diagnosis.as_dict())
        return
    for part in render(diagnosis):
        console().print(part)

"""The ranks' part of `dsbatch sweep`: measure one candidate."""

from pathlib import Path
from typing import Any

from torch import distributed

from dsbatch.device.machine import describe_machine
from dsbatch.device.memory import make_meter
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.job_files.job import Job
from dsbatch.launching.tasks import RESULT_FILE
from dsbatch.policy.budget import Budget
from dsbatch.records.json_io import write_json
from dsbatch.records.step_breakdown import mean_breakdown
from dsbatch.train.auto_layout import choose_layout
from dsbatch.train.setup import build_engine, prepare
from dsbatch.train.timed_steps import WARM_UP_STEPS, time_and_peaks, timed_steps


def run(job: Job, folder: Path, steps: int, memory_budget: Any) -> None:
    """The budget, in a job's syntax, is recorded beside the peaks and does not limit them."""
    prepared = prepare(job)
    job = choose_layout(job, prepared).job
    built = build_engine(job, prepared, is_real=False)
    timed = timed_steps(
        built, prepared.steps_data(job), job.sizes, steps, WARM_UP_STEPS, **job.loader_options
    )
    seconds, peaks = time_and_peaks(timed)
    device_bytes = make_meter(current_device()).device_bytes
    allowed = Budget.parse(memory_budget or "100%").at(0, device_bytes, distributed.get_rank())
    idle, budgets = world().gather([prepared.idle_bytes, allowed])
    if distributed.get_rank() == 0:
        figures = {
            "cuts": job.cuts or [],
            "seconds_per_step": seconds,
            "peak_bytes": peaks,
            "split_seconds": mean_breakdown(step.split_seconds for step in timed),
            "idle_bytes": [int(amount) for amount in idle],
            "budget_bytes": [int(amount) for amount in budgets],
        }
        write_json(folder / RESULT_FILE, {"figures": figures, "machine": describe_machine(world())})

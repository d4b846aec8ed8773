"""Time to finish under a budget that drops and recovers: dsbatch, one safe size, and restarts.

The rivals keep DeepSpeed's own cut, and know beforehand which sizes fit. Target: dsbatch is the quickest.
"""

import argparse
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from dsbatch.job_files.job import read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch_job
from dsbatch.plan.candidates import measure
from dsbatch.records.candidates import Candidate
from dsbatch.records.step_log import read_steps
from dsbatch.units import MIB

JOB = ["dsbatch.dataset=synthetic", "dsbatch.epochs=null", "dsbatch.monitor=null", "dsbatch.cuts=[8]"]
JOB += ["dsbatch.batch_norm_group=false", "dsbatch.checkpoint_every=false"]


class Case(NamedTuple):
    safe: int
    too_large: int
    """The low budget lies just under this micro-batch's peak."""
    fastest: int
    phase: int
    """The steps before, during and after the drop."""


CASES = {32: Case(16, 32, 64, 16), 96: Case(16, 32, 64, 8)}
"""By the images' side. At 32 pixels the weights set the peak, and at 96 the activations."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pixels", type=int, choices=list(CASES), default=32)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--phase", type=int, help="steps before, during and after the drop")
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    arguments = parser.parse_args()
    case, base = CASES[arguments.pixels], [*JOB, f"dsbatch.image_size={arguments.pixels}"]
    placement, phase = place_ranks(2, arguments.device), arguments.phase or case.phase
    probe, _ = measure(
        read_job("resnet18-mnist", base), Candidate(2, case.too_large, 256, cuts=[8]), placement, 3
    )
    low, high = probe.highest_peak_bytes - MIB, 3 * probe.highest_peak_bytes
    monitor = f"dsbatch.monitor.memory_budget={[[0, high], [phase, low], [2 * phase, high]]}"
    saving = f"dsbatch.checkpoint_every={phase}"
    # For each way, its launches: the micro-batch to start at, the phase to end after, and other settings.
    ways = {
        "dsbatch": [(case.safe, 3, monitor, "dsbatch.monitor.move_cuts=true")],
        "one safe size": [(case.safe, 3)],
        "restarting": [(case.fastest, 1, saving), (case.safe, 2, saving), (case.fastest, 3, saving)],
    }
    times: dict[str, list[float]] = {name: [] for name in ways}
    print(f"the budget drops to {low // MIB} MiB", flush=True)
    for repeat in range(arguments.repeats):
        for name in list(ways)[:: -1 if repeat % 2 else 1]:
            with tempfile.TemporaryDirectory() as folder:
                begin = time.perf_counter()
                for size, end, *more in ways[name]:
                    sizes = [f"train_micro_batch_size_per_gpu={size}", f"dsbatch.max_steps={end * phase}"]
                    job = read_job("resnet18-mnist", [*base, *sizes, f"dsbatch.output_dir={folder}", *more])
                    launch_job(job.data, [], placement, subprocess.DEVNULL)
                times[name].append(time.perf_counter() - begin)
                steps = read_steps(Path(folder))
            over = sum(max(step.peak_bytes) > (low if step.step // phase == 1 else high) for step in steps)
            ends = ", ".join(f"{step.micro_batch} at {step.cuts}" for step in steps[phase - 1 :: phase])
            print(
                f"{name}: {times[name][-1]:.0f} s, {over} steps over budget, phases end with {ends}",
                flush=True,
            )
    for name in list(ways)[1:]:
        ratios = [theirs / ours for theirs, ours in zip(times[name], times["dsbatch"], strict=True)]
        print(f"{name} over dsbatch: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()

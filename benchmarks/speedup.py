"""What dsbatch settles at, from micro-batch 8, against DeepSpeed's own cut at that size. Target: 2 times."""

import argparse
import json
import subprocess
import tempfile
from pathlib import Path
from statistics import fmean, median

from dsbatch.job_files.job import read_job
from dsbatch.launching.devices import Device, Placement, place_ranks
from dsbatch.launching.launcher import launch, launch_job
from dsbatch.records.run import read_summary
from dsbatch.records.step_log import read_steps

GLOBAL_BATCH, SETTLING_STEPS, WARM_UP, TIMED_STEPS = 256, 30, 2, 10


def plain(placement: Placement, folder: Path) -> float:
    script, result = Path(__file__).with_name("plain_deepspeed.py"), folder / "plain.json"
    launch([str(script), str(WARM_UP + TIMED_STEPS), str(result)], placement, subprocess.DEVNULL)
    measured = json.loads(result.read_text())
    speed = GLOBAL_BATCH / fmean(measured["seconds"][WARM_UP:])
    print(f"plain DeepSpeed: {speed:.0f} samples/s at micro-batch 8, cuts {measured['cuts']}", flush=True)
    return speed


def monitored(placement: Placement, folder: Path) -> float:
    overrides = [
        "train_micro_batch_size_per_gpu=8",
        "dsbatch.dataset=synthetic",
        "dsbatch.epochs=null",
        "dsbatch.checkpoint_every=false",
        f"dsbatch.max_steps={SETTLING_STEPS + TIMED_STEPS}",
        f"dsbatch.output_dir={folder}",
    ]
    launch_job(read_job("resnet18-mnist", overrides).data, ["--overwrite"], placement, subprocess.DEVNULL)
    steps, summary = read_steps(folder), read_summary(folder) or {}
    speed = GLOBAL_BATCH / fmean(step.seconds for step in steps[SETTLING_STEPS:])
    settled = max((step.step for step in steps if step.change), default=0)
    print(
        f"dsbatch: {speed:.0f} samples/s at micro-batch {steps[-1].micro_batch}, cuts {summary['cuts']}, "
        f"last change at step {settled}",
        flush=True,
    )
    return speed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    arguments = parser.parse_args()
    placement, ratios = place_ranks(2, arguments.device), []
    with tempfile.TemporaryDirectory() as folder:
        for repeat in range(arguments.repeats):
            order = (monitored, plain) if repeat % 2 else (plain, monitored)
            speeds = {side: side(placement, Path(folder)) for side in order}
            ratios.append(speeds[monitored] / speeds[plain])
    print(f"dsbatch over plain: {median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()

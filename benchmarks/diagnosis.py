"""For a job with each cause: the verdict, the gain that `diagnose` promises, and what its advice brings.

The job as it is and as advised then live in the same two ranks, and take turns.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from dsbatch.diagnose.command import diagnose
from dsbatch.job_files.job import job_for, read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined

ROUNDS, STEPS = 3, 3
COMMON = [
    "dsbatch.dataset=synthetic",
    "dsbatch.monitor=null",
    "dsbatch.stages=1",
    "dsbatch.batch_norm_group=false",
]


def sized(total: int, size: int, *more: str) -> list[str]:
    return [*COMMON, f"train_batch_size={total}", f"train_micro_batch_size_per_gpu={size}", *more]


AILING = [
    "dsbatch.model=tests.launched.ranks.diagnose:Lstm",
    "dsbatch.dataset=tests.launched.ranks.diagnose:sentences",
]
JOBS = {
    "data": sized(128, 64, "dsbatch.dataset=benchmarks.diagnosis:remote_images"),
    "communication": sized(16, 8, *AILING, 'optimizer={"type": "SGD", "params": {"lr": 0.01}}'),
    "pipeline": sized(256, 64, "dsbatch.stages=2", "dsbatch.cuts=[1]"),
    "small-batch": sized(64, 2),
    "straggler": sized(256, 128, "dsbatch.model=benchmarks.diagnosis:slowed_resnet"),
}
STRAGGLER_FIXED = "dsbatch.model=resnet18"
"""What the straggler's advice comes to."""


def remote_images():
    import torch

    class Remote(torch.utils.data.TensorDataset):
        def __getitem__(self, index):
            time.sleep(0.015)
            return super().__getitem__(index)

    return Remote(torch.randn(2048, 3, 32, 32), torch.randint(10, (2048,))), None


def slowed_resnet(num_classes):
    import torchvision

    model = torchvision.models.resnet18(num_classes=num_classes)
    if os.environ["RANK"] == "1":
        model.register_forward_hook(lambda _, __, output: time.sleep(0.006 * len(output)))
    return model


def take_turns(sides: list[list[str]], result: Path) -> None:
    from torch import distributed

    from dsbatch.train.setup import build_engine, prepare
    from dsbatch.train.timed_steps import timed_steps

    jobs = [job_for(read_job("resnet18-mnist", side), 2) for side in sides]
    parts = [(job, prepared := prepare(job), build_engine(job, prepared)) for job in jobs]
    speeds = [[], []]
    for number in range(ROUNDS):
        for side in (0, 1) if number % 2 else (1, 0):
            job, prepared, built = parts[side]
            ahead = job.num_workers * job.prefetch_factor
            steps = timed_steps(
                built, prepared.train_set, job.sizes, STEPS + 2 * ahead, 2 + ahead, **job.loader_options
            )
            speeds[side].append(job.sizes.global_batch / fmean(step.seconds for step in steps))
    if distributed.get_rank() == 0:
        result.write_text(json.dumps([new / old for old, new in zip(*speeds, strict=True)]))


def main(names: list[str], device: Device) -> None:
    placement = place_ranks(2, device)
    os.chdir(Path(__file__).parents[1])
    for name in names:
        found = diagnose(job_for(read_job("resnet18-mnist", JOBS[name]), 2), placement, STEPS)
        cause = found.causes[0]
        sides = [JOBS[name], JOBS[name] + (cause.advice.settings or [STRAGGLER_FIXED])]
        with tempfile.TemporaryDirectory() as folder:
            result = Path(folder, "gains.json")
            launch(
                ["--module", "benchmarks.diagnosis", "--turns", json.dumps(sides), str(result)],
                placement,
                subprocess.DEVNULL,
            )
            gains = json.loads(result.read_text())
        print(
            f"{name}: verdict {cause.verdict}, {cause.advice.settings}, promised {cause.advice.gain:.2f}, "
            f"brought {median(gains):.2f} ({min(gains):.2f} to {max(gains):.2f})",
            flush=True,
        )


if __name__ == "__main__":
    if "--turns" in sys.argv:
        with joined():
            take_turns(json.loads(sys.argv[-2]), Path(sys.argv[-1]))
    else:
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
        parser.add_argument("--device", type=Device, default=Device.AUTO)
        arguments = parser.parse_args()
        main(arguments.only, arguments.device)

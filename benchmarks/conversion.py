"""What conversion and `batch_norm_group` cost ResNet18 on one rank, and what a rank of VGG11 holds."""

import argparse
import copy
import math
import time
from pathlib import Path
from statistics import fmean, stdev

from dsbatch.job_files.job import job_for, read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined
from dsbatch.units import MIB

MICRO_BATCH, WARM_UP = 32, 3


def speed(rounds: int, device: str) -> None:
    import torch

    import dsbatch
    from dsbatch.models.norm_groups import group_batch_norm

    torch.set_num_threads(1)
    plain, images = (
        dsbatch.build_model("resnet18").to(device),
        torch.randn(MICRO_BATCH, 3, 32, 32, device=device),
    )
    specs = dsbatch.layer_specs(plain, images)
    models = {"plain": plain, "converted": torch.nn.Sequential(*(spec.build() for spec in specs))}
    for size in (16, 8, 4):
        group_batch_norm(models.setdefault(f"groups of {size}", copy.deepcopy(plain)), size)
    times: dict[str, list[float]] = {name: [] for name in models}
    for number in range(WARM_UP + rounds):
        for name in list(models)[:: 1 if number % 2 else -1]:
            begin = time.perf_counter()
            models[name](images).square().mean().backward()
            next(models[name].parameters()).grad.sum().item()  # Waits for the device.
            times[name].append(time.perf_counter() - begin)
    for name in list(models)[1:]:
        logs = [math.log(a / b) for a, b in zip(times[name], times["plain"], strict=True)][WARM_UP:]
        low, ratio, high = (
            math.exp(fmean(logs) + side * 1.96 * stdev(logs) / math.sqrt(rounds)) for side in (-1, 0, 1)
        )
        print(f"{name} over plain: {ratio:.3f} (95% interval {low:.3f} to {high:.3f})", flush=True)


def holding() -> None:
    from dsbatch.device.cpu_meter import CpuMeter
    from dsbatch.train.setup import build_engine, prepare

    job, meter = (
        job_for(read_job("vgg11-cifar10", ["dsbatch.dataset=synthetic", "dsbatch.cuts=[8]"]), 2),
        CpuMeter(),
    )
    meter.start_step()
    prepared = prepare(job)
    engine = build_engine(job, prepared).engine
    own = sum(parameter.nbytes for parameter in engine.module.parameters()) / MIB
    grown = (meter.peak_bytes() - prepared.idle_bytes) / MIB
    print(f"rank {engine.global_rank}: {own:.0f} MiB of parameters; at most {grown:.0f} MiB above idle")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.local_rank is None:
        speed(arguments.rounds, place_ranks(1, arguments.device).kind)
        launch([str(Path(__file__))], place_ranks(2, Device.CPU))  # Layers are built in the host's memory.
        return
    with joined():
        holding()


if __name__ == "__main__":
    main()

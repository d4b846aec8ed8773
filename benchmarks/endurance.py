"""Memory growth over 2,000 steps with 200 resizes, on a small two-stage network. Target: under 2%."""

import argparse
from itertools import cycle

from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined

STEPS, HELD, WINDOW = 2000, 10, 100
SIZES = (4, 16, 8, 32, 16)


def run() -> None:
    import torch
    from torch import nn
    from torch.utils.data import TensorDataset

    from dsbatch import attach
    from dsbatch.integrations.deepspeed.pipeline import CutPipeline
    from dsbatch.integrations.deepspeed.startup import start_engine
    from dsbatch.train.timed_steps import take_steps

    layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2), nn.Flatten()]
    layers.append(nn.Linear(16 * 7 * 7, 10))
    config = {"train_batch_size": 32, "optimizer": {"type": "AdamW"}}
    engine = start_engine(lambda: CutPipeline(layers, [3], loss_fn=nn.CrossEntropyLoss()), config)
    monitor = attach(
        engine,
        TensorDataset(torch.randn(1000, 3, 32, 32), torch.arange(1000) % 10),
        memory_budget="90%",
        batch_norm_group=False,
    )
    peaks, resizes, sizes = [], 0, cycle(SIZES)
    while len(peaks) < STEPS:
        monitor.resize(micro_batch=next(sizes))
        resizes += 1
        peaks += [step.peak_bytes for step in take_steps(monitor, HELD)]
    if engine.global_rank == 0:
        for rank, own in enumerate(zip(*peaks, strict=True)):
            first, last = max(own[:WINDOW]), max(own[-WINDOW:])
            print(
                f"rank {rank}: {first / 2**20:.1f} MiB, then {last / first - 1:+.2%} after {resizes} resizes"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.local_rank is None:
        launch([__file__], place_ranks(2, arguments.device))
        return
    with joined():
        run()


if __name__ == "__main__":
    main()

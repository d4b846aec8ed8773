"""The time of the monitor's all-gather of a few numbers, over Unix sockets and over gloo, in turn."""

import argparse
import time
from statistics import median

import torch
from torch import distributed

from dsbatch.device.collectives import RankGroup
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch

VALUES = [1.0] * 16


def measure(rounds: int) -> None:
    distributed.init_process_group("gloo")
    with_sockets, with_gloo = (RankGroup(torch.device("cpu"), distributed.group.WORLD) for _ in range(2))
    vars(with_gloo)["_mesh"] = None
    seconds: dict[RankGroup, list[float]] = {with_sockets: [], with_gloo: []}
    matrix = torch.ones(300, 300)
    for _ in range(rounds):
        for ranks, times in seconds.items():
            matrix @ matrix  # Gloo's threads are asleep after a step.
            with_sockets.gather([0])
            started_at = time.perf_counter()
            ranks.gather(VALUES)
            times.append(time.perf_counter() - started_at)
    if with_sockets.rank == 0:
        sockets, gloo = (1000 * median(times) for times in seconds.values())
        print(f"Unix sockets {sockets:.3f} ms, gloo {gloo:.3f} ms: {gloo / sockets:.0f} times as long")
    distributed.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.local_rank is None:
        program = [__file__, f"--rounds={arguments.rounds}"]
        launch(program, place_ranks(2, Device.CPU), variables={"OMP_NUM_THREADS": "1"})
    else:
        measure(arguments.rounds)


if __name__ == "__main__":
    main()

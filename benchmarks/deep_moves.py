"""What `move_cuts` costs in a deep model. Run it as `python -m benchmarks.deep_moves`.

Target: a step at 1,000 layers takes about 10 times as long as one at 100. The layers are too small to take
any compute time, so that the monitor's own work shows.
"""

import argparse
from functools import partial
from statistics import fmean

from torch import nn

from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined

MODULE = "benchmarks.deep_moves"
DEPTHS = 100, 1000


def _chain(layers: int) -> nn.Module:
    first = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 10))
    return nn.Sequential(first, *(nn.Linear(10, 10) for _ in range(layers - len(first))))


of_100 = partial(_chain, 100)
of_1000 = partial(_chain, 1000)


def compare(rounds: int) -> None:

    from benchmarks.in_turn import report
    from dsbatch.gpu_check.in_turn import seconds_in_turn, started
    from dsbatch.train.timed_steps import take_steps

    sizes = ["train_batch_size=16", "train_micro_batch_size_per_gpu=8", "dsbatch.monitor.max_micro_batch=8"]
    turns = {}
    for moves in ("true", "false"):
        for depth in DEPTHS:
            job = [f"dsbatch.model={MODULE}:of_{depth}", f"dsbatch.cuts=[{depth // 2}]", *sizes]
            monitor, _ = started("resnet18", [*job, f"dsbatch.monitor.move_cuts={moves}"])
            turns[f"{moves} {depth}"] = partial(next, take_steps(monitor, 1 + rounds))
    times = seconds_in_turn(turns, rounds)
    for moves in ("true", "false"):
        # The mean, as only some steps search for cuts.
        shallow, deep = (1000 * fmean(times[f"{moves} {depth}"]) for depth in DEPTHS)
        report(f"move_cuts {moves}: {shallow:.1f} ms and {deep:.1f} ms a step, {deep / shallow:.1f} times")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.local_rank is None:
        launch(["--module", MODULE, f"--rounds={arguments.rounds}"], place_ranks(2, arguments.device))
        return
    with joined():
        compare(arguments.rounds)


if __name__ == "__main__":
    main()

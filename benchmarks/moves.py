"""Moving the cuts of ResNet18.

Targets: from cut 1, within 5% of the best fixed cut by step 20; under three steps a move; and a peak that
grows by under 2% in 50 moves.
"""

import argparse
import json
import sys
from functools import partial
from itertools import product
from statistics import median

from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined

MOVING = "dsbatch.monitor.move_cuts=true"
MOVES, ENDS = 50, ([4], [8])


def from_cut_1(rounds: int) -> None:
    from in_turn import ratio, report

    from dsbatch.gpu_check.in_turn import seconds_in_turn, started
    from dsbatch.job_files.settings import added_options
    from dsbatch.train.timed_steps import take_steps

    monitor, layout = started("resnet18", [MOVING, "dsbatch.cuts=[1]"])
    for step in take_steps(monitor, 20):
        if step.change or not step.step:
            report(
                f"step {step.step}: cuts {step.cuts}, micro-batch {step.micro_batch}, {step.seconds:.2f} s"
            )
    options = [f"{key}={json.dumps(value)}" for key, value in added_options(layout.job.config, {}).items()]
    monitors = {"moved": monitor}
    for cut, size in product((5, 6, 7), (64, 128)):
        fixed = ["dsbatch.monitor=null", f"dsbatch.cuts=[{cut}]", f"train_micro_batch_size_per_gpu={size}"]
        monitors[f"cut {cut} at {size}"] = started("resnet18", [*fixed, *options])[0]
    turns = {name: partial(next, take_steps(each, 1 + rounds)) for name, each in monitors.items()}
    times = seconds_in_turn(turns, rounds)
    report(", ".join(f"{name}: {median(seconds):.3f} s" for name, seconds in times.items()))
    ours = times.pop("moved")
    report(f"step time over the best fixed cut's: {ratio(ours, min(times.values(), key=median))}")


def back_and_forth() -> None:
    from in_turn import report

    from dsbatch.gpu_check.in_turn import started
    from dsbatch.train.cut_moves import CutMove
    from dsbatch.train.timed_steps import take_steps

    pinned = ["train_micro_batch_size_per_gpu=64", "dsbatch.monitor.max_micro_batch=64"]
    monitor, _ = started("resnet18", [MOVING, f"dsbatch.cuts={ENDS[1]}", *pinned])
    list(take_steps(monitor, 2))
    pairs = []
    for number in range(MOVES):
        monitor.hooks[-1].move(monitor.steps_done, CutMove(ENDS[number % 2], 64, "moved by the benchmark"))
        pairs.append(list(take_steps(monitor, 2)))
    costs = [first.seconds / second.seconds - 1 for first, second in pairs]
    report(f"a move costs {median(costs):.2f} steps, and at most {max(costs):.2f}")
    for rank in range(2):
        early, late = (
            max(step.peak_bytes[rank] for pair in each for step in pair) for each in (pairs[:6], pairs[-6:])
        )
        report(f"rank {rank}: {early / 2**20:.0f} MiB, then {late / early - 1:+.2%} after {MOVES} moves")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument("--launches", type=int, default=3, help="from cut 1")
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("--part", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.part:
        for part in ["speed"] * arguments.launches + ["cost"]:
            launch([*sys.argv, "--part", part], place_ranks(2, arguments.device))
        return
    with joined():
        if arguments.part == "speed":
            from_cut_1(arguments.rounds)
        else:
            back_and_forth()


if __name__ == "__main__":
    main()

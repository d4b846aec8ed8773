"""`train` with no plan and no cuts, against plain DeepSpeed's best micro-batch at its own cut.

The targets are 1.45 times for ResNet18, and 1.6 for VGG11.
"""

import argparse
import sys
import time
from functools import partial
from statistics import median
from typing import Any

from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined


def compare(arguments: argparse.Namespace) -> None:
    import plain_deepspeed
    from in_turn import ratio, report

    from dsbatch.gpu_check.in_turn import seconds_in_turn, started
    from dsbatch.job_files.settings import added_options
    from dsbatch.train.timed_steps import take_steps

    begin = time.perf_counter()
    monitor, layout = started(arguments.model, arguments.set)
    report(f"start-up: {time.perf_counter() - begin:.0f} s; {added_options(layout.job.config, {})}")
    for step in take_steps(monitor, arguments.settling):
        if step.change or not step.step:
            report(
                f"step {step.step}: cuts {step.cuts}, micro-batch {step.micro_batch}, {step.seconds:.2f} s"
            )
    steps = take_steps(monitor, 1 + arguments.rounds)
    turns = {"dsbatch": partial(next, steps)}

    def plain_step(engine: Any, data: Any) -> Any:
        return engine.train_batch(data).item()

    for kind in ("plain", "fused"):
        for size in arguments.micro_batches:
            engine = plain_deepspeed.start(size, name=arguments.model, fused=kind == "fused")
            turns[f"{kind} at {size}"] = partial(plain_step, engine, plain_deepspeed.batches(size))
    times = seconds_in_turn(turns, arguments.rounds)
    report(", ".join(f"{name}: {median(seconds):.3f} s" for name, seconds in times.items()))
    for kind in ("plain", "fused"):
        best = min((seconds for name, seconds in times.items() if name.startswith(kind)), key=median)
        report(f"dsbatch's throughput over the best {kind}: {ratio(best, times['dsbatch'])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=["resnet18", "vgg11"])
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[32, 64, 128], help="of the baseline")
    parser.add_argument("--settling", type=int, default=12, help="dsbatch's steps before the timed ones")
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--launches", type=int, default=3)
    parser.add_argument("--set", action="append", default=[], help="as for dsbatch train")
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_rank:
        with joined():
            compare(arguments)
        return
    for _ in range(arguments.launches):
        launch([*sys.argv, "--as-rank"], place_ranks(2, arguments.device))


if __name__ == "__main__":
    main()

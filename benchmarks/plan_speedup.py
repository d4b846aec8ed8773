"""A plan's pick on two stages in fp32, against plain DeepSpeed's own cut at each micro-batch. Target: 1.15.

All engines live in the same two ranks and take steps in turn.
"""

import argparse
import json
import time
from pathlib import Path
from statistics import median

from dsbatch.cost_model.grid import Lists
from dsbatch.cost_model.profile import read_profile
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.plan.candidates import config_of
from dsbatch.plan.command import Plan
from dsbatch.records.pareto import choose
from dsbatch.reports.sweep import describe
from dsbatch.train.joining import joined

WARM_UP = 1


def compare(config: dict, sizes: list[int], rounds: int) -> None:
    import plain_deepspeed
    from torch import distributed

    from dsbatch.train.setup import build_engine, prepare
    from dsbatch.train.timed_steps import take_steps

    job = job_for(Document("the pick", "", config), 2)
    prepared, total = prepare(job), job.sizes.global_batch
    whole_steps = [prepared.train_set[index] for index in range(4 * total)]
    steps = take_steps(build_engine(job, prepared).attach(whole_steps), WARM_UP + rounds)
    turns = {"the pick": lambda: next(steps)}
    for size in sizes:
        engine = plain_deepspeed.start(size, name=job.model, global_batch=total)
        data = plain_deepspeed.batches(size)
        turns[f"plain at {size}, cut {engine.module.parts[1]}"] = lambda e=engine, d=data: e.train_batch(
            d
        ).item()

    times: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(WARM_UP + rounds):
        for name in list(turns)[:: 1 if number % 2 else -1]:
            distributed.barrier()
            begin = time.perf_counter()
            turns[name]()
            times[name] += [time.perf_counter() - begin] * (number >= WARM_UP)
    if distributed.get_rank() == 0:
        for name, seconds in times.items():
            print(f"{name}: {total / median(seconds):.1f} samples/s")
        ours = times.pop("the pick")
        ratios = [a / b for a, b in zip(min(times.values(), key=median), ours, strict=True)]
        print(f"the pick over the best plain: {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", help="of resnet18 or vgg11")
    parser.add_argument("--global-batch", type=int, default=256)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[16, 32, 64, 128, 256])
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--orders", type=json.loads, help=argparse.SUPPRESS)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.orders:
        with joined():
            compare(*arguments.orders)
        return
    plan = Plan(read_profile(Path(arguments.profile)), 2, [])
    plan.predict(Lists(arguments.micro_batches, [arguments.global_batch], [2]), [])
    pick = choose(plan.candidates).fastest
    print(f"the pick: {describe(pick)}, cuts {pick.cuts}", flush=True)
    orders = [config_of(plan.profile.job, pick, 2), arguments.micro_batches, arguments.rounds]
    launch([__file__, arguments.profile, f"--orders={json.dumps(orders)}"], place_ranks(2, arguments.device))


if __name__ == "__main__":
    main()

"""What the monitor costs at the same sizes and cut. Target: at most 1%.

A plain engine and dsbatch's live in the same two ranks and take steps in turn, since a machine's
speed drifts by more than 2% between two launches.
"""

import argparse
import math
import tempfile
import time
from collections.abc import Callable
from statistics import fmean, stdev
from typing import Any

from dsbatch.job_files.job import job_for, read_job
from dsbatch.launching.devices import Device, place_ranks
from dsbatch.launching.launcher import launch
from dsbatch.train.joining import joined

MICRO_BATCH, CUT, WARM_UP = 64, 5, 4


def compare(pairs: int, output_dir: str) -> None:
    import plain_deepspeed
    from torch import distributed

    from dsbatch import attach
    from dsbatch.train.progress import showing_progress
    from dsbatch.train.setup import build_engine, prepare
    from dsbatch.train.timed_steps import take_steps

    plain, data = plain_deepspeed.start(MICRO_BATCH, CUT), plain_deepspeed.batches(MICRO_BATCH)
    overrides = [
        "dsbatch.dataset=synthetic",
        "dsbatch.augment=true",
        "dsbatch.batch_norm_group=false",
        f"dsbatch.cuts=[{CUT}]",
        "optimizer.params.fused=false",
    ]
    job = job_for(read_job("resnet18-mnist", overrides), 2)
    prepared = prepare(job)
    dataset, engine = prepared.train_set, build_engine(job, prepared).engine
    monitor = attach(engine, dataset, memory_budget="90%", output_dir=output_dir, batch_norm_group=False)
    monitor.resize(micro_batch=MICRO_BATCH)  # It still measures, decides and records, but tries no others.
    steps = take_steps(monitor, WARM_UP + pairs)

    inside: list[float] = []
    train_batch = engine.train_batch

    def timed_train_batch(batches: Any) -> Any:
        begin = time.perf_counter()
        loss = train_batch(batches)
        inside.append(time.perf_counter() - begin)
        return loss

    def seconds(step: Callable[[], object]) -> float:
        distributed.barrier()
        begin = time.perf_counter()
        step()
        return time.perf_counter() - begin

    engine.train_batch = timed_train_batch
    times: dict[str, list[float]] = {"plain": [], "dsbatch": []}
    is_first = distributed.get_rank() == 0
    with showing_progress(lambda: WARM_UP + pairs, enabled=is_first) as show:
        turns = [("plain", lambda: plain.train_batch(data).item()), ("dsbatch", lambda: show(next(steps)))]
        for _ in range(WARM_UP + pairs):
            turns.reverse()
            for name, step in turns:
                times[name].append(seconds(step))

    if is_first:
        theirs, ours = times["plain"][WARM_UP:], times["dsbatch"][WARM_UP:]
        logs = [math.log(a / b) for a, b in zip(ours, theirs, strict=True)]
        centre, spread = fmean(logs), 1.96 * stdev(logs) / math.sqrt(pairs)
        outside = fmean(ours) - fmean(inside[WARM_UP:])
        print(f"plain DeepSpeed {fmean(theirs):.4f} s a step, dsbatch {fmean(ours):.4f} s, {pairs} pairs")
        low, ratio, high = (math.exp(centre + side * spread) for side in (-1, 0, 1))
        print(f"step time, dsbatch over plain: {ratio:.3f} (95% interval {low:.3f} to {high:.3f})")
        print(f"outside train_batch: {1000 * outside:.1f} ms a step, {outside / fmean(ours):.2%}")
        print(
            f"data wait, with crop and flip: "
            f"{max(monitor.summary()['split_seconds']['data']) / fmean(ours):.2%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=160)
    parser.add_argument("--device", type=Device, default=Device.AUTO)
    parser.add_argument("--local_rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.local_rank is None:
        launch([__file__, f"--pairs={arguments.pairs}"], place_ranks(2, arguments.device))
        return
    with joined(), tempfile.TemporaryDirectory() as output_dir:
        compare(arguments.pairs, output_dir)


if __name__ == "__main__":
    main()

"""The monitor in Megatron's trainer on one CPU rank, against every fixed micro-batch and recomputation.

Run it as `PYTHONPATH=.venv/megatron python -m benchmarks.pretrain_speed`. Each setting is a job of its own,
and the jobs take their steps in turn. The fastest three that fit then race the monitor, so that the choice of
the best is not made on the timings that it is judged by.
"""

import argparse
import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial, wraps
from importlib import import_module
from itertools import product
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import dsbatch
from benchmarks import megatron_on_cpu
from benchmarks.trainer_speed import job
from dsbatch.device.glibc_heap import keep_freed_memory
from dsbatch.device.memory import make_meter
from dsbatch.gpu_check.megatron import WITHOUT_EXTENSIONS
from dsbatch.gpu_check.megatron_import import import_trainer
from dsbatch.launching.launcher import free_port
from dsbatch.records.step_log import read_steps
from dsbatch.units import MIB

LAYERS = 4
FLAGS = f"""
    --num-layers {LAYERS} --hidden-size 256 --num-attention-heads 4 --seq-length 64
    --max-position-embeddings 64 --vocab-size 1023 --global-batch-size 32 --train-iters 1000 --lr 1e-4
    --hidden-dropout 0 --attention-dropout 0 --eod-mask-loss --num-workers 0 --eval-iters 0
    --eval-interval 1000 --distributed-backend gloo --use-cpu-initialization {WITHOUT_EXTENSIONS}
"""


class Setting(NamedTuple):
    micro_batch: int
    recomputed: int
    budget: str | None = None
    """With a budget, the job is monitored."""

    def __str__(self) -> str:
        return f"micro-batch {self.micro_batch}, {self.recomputed} layers recomputed"


def train(setting: Setting, pipe: Connection, folder: str) -> None:
    """Before each step it sends the last one's peak memory, and waits."""
    os.environ.update(
        RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())
    )
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    keep_freed_memory()  # The monitor does so on a CPU, and must gain nothing by it.
    training = import_module("megatron.training.training")
    meter = make_meter(torch.device("cpu"))

    def train_in_turn(stock: Any, *args: Any, **kwargs: Any) -> None:
        @wraps(train_step := training.train_step)
        def step_in_turn(*args: Any, **kwargs: Any) -> Any:
            pipe.send((meter.peak().total_bytes, folder))
            pipe.recv()
            return train_step(*args, **kwargs)

        training.train_step = step_in_turn
        meter.start_step()
        stock(*args, **kwargs)

    training.train = partial(train_in_turn, training.train)
    if setting.budget:
        dsbatch.attach_pretrain(memory_budget=setting.budget, output_dir=folder)
    sys.argv[1:] = [*FLAGS.split(), "--micro-batch-size", str(setting.micro_batch)]
    if setting.recomputed:
        sys.argv += [
            "--recompute-granularity=full",
            "--recompute-method=block",
            f"--recompute-num-layers={setting.recomputed}",
        ]
    import_module("dsbatch.gpu_check.pretrain_job").train()


def race(settings: Sequence[Setting], settling: int, rounds: int) -> tuple[np.ndarray, list[int]]:
    """The seconds by setting and round, and each setting's peak bytes. Only a monitor gets time to settle."""
    seconds = np.zeros((len(settings), rounds))
    with ExitStack() as stack:
        pipes = [stack.enter_context(job(partial(train, setting), ranks=1))[0] for setting in settings]
        reports = [pipe.recv() for pipe in pipes]

        def step(index: int) -> float:
            started_at = time.perf_counter()
            pipes[index].send(None)
            reports[index] = pipes[index].recv()
            return time.perf_counter() - started_at

        for index, setting in enumerate(settings):
            for _ in range(settling if setting.budget else 2):
                step(index)
        for number in range(rounds):
            for index in np.random.RandomState(number).permutation(len(settings)):
                seconds[index, number] = step(index)
        if settings[0].budget:
            last = read_steps(Path(reports[0][1]))[-1]
            print(f"The monitor ends at {Setting(last.micro_batch, last.checkpointed_layers)}.")
    return seconds, [peak_bytes for peak_bytes, _ in reports]


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--budget-mib", type=int, default=4096)
    parser.add_argument("--settling", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=30)
    arguments = parser.parse_args()
    os.environ["TORCHDYNAMO_DISABLE"] = "1"
    torch.set_num_threads(1)
    import_trainer()
    megatron_on_cpu.install()

    fixed = [Setting(*pair) for pair in product((1, 2, 4, 8, 16, 32), range(LAYERS + 1))]
    seconds, peaks = race(fixed, 0, 3)
    fitting = {}
    for setting, times, peak_bytes in zip(fixed, seconds, peaks, strict=True):
        print(f"{setting}: {times.min():.3f} s a step, {peak_bytes / MIB:.0f} MiB")
        if peak_bytes <= arguments.budget_mib * MIB:
            fitting[setting] = times.min()

    start = Setting(1, LAYERS)
    finalists = [
        start._replace(budget=f"{arguments.budget_mib}MiB"),
        start,
        *sorted(fitting, key=fitting.get)[:3],
    ]
    seconds, _ = race(finalists, arguments.settling, arguments.rounds)
    resampled = np.random.RandomState(0).randint(arguments.rounds, size=(2000, arguments.rounds))
    for setting, times in zip(finalists[1:], seconds[1:], strict=True):
        low, high = np.percentile(times[resampled].sum(1) / seconds[0][resampled].sum(1), [2.5, 97.5])
        print(f"Over {setting}: {times.sum() / seconds[0].sum():.3f} (95% interval {low:.3f} to {high:.3f})")


if __name__ == "__main__":
    main()

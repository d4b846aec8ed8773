"""Hugging Face's Trainer at ZeRO 2 on two CPU ranks, unmodified and regrouped with no speed-ups.

Run it as `python -m benchmarks.trainer_speed CASE`. Each way is a job of its own, and the jobs take steps in
turn. Targets: on `uneven` text, 1.5 times the speed of the best fixed batch, and that of the best
`batch_rebalance`; on `even` text, 0.98 times the speed of the best fixed batch. In `killer`, one long sample
ends the unmodified job, and the monitored one must finish. A size that is listed several times gets as many
jobs, and their mean counts: equal jobs differ by a few percent, as their heaps take different page faults.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import psutil
import torch
import transformers

import dsbatch
from benchmarks.text_speed import SMALL
from dsbatch.errors import one_line
from dsbatch.gpu_check.uneven_text import GLOBAL_BATCH, collate, text
from dsbatch.integrations.deepspeed.startup import join_ranks
from dsbatch.launching.launcher import free_port
from dsbatch.units import MIB

RANKS = 2
PER_RANK = GLOBAL_BATCH // RANKS
_AUTO = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"


class Way(NamedTuple):
    batch: int
    kind: str = "fixed"

    def __str__(self) -> str:
        return f"{self.kind}, batch {self.batch}"


Training = Callable[[Way, str, Callable[[], None]], None]
"""Trains one way in a folder, and calls the function after each step."""


def train(data: Sequence[torch.Tensor], way: Way, folder: str, after_step: Callable[[], None]) -> None:
    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            after_step()

    arguments = transformers.TrainingArguments(
        folder,
        deepspeed=dict.fromkeys(_AUTO, "auto")
        | {"zero_optimization": {"stage": 2, "reduce_bucket_size": 2e6}},
        per_device_train_batch_size=way.batch,
        gradient_accumulation_steps=PER_RANK // way.batch,
        train_sampling_strategy="batch_rebalance" if way.kind == "batch_rebalance" else "random",
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SMALL, use_cache=False))
    trainer = transformers.Trainer(
        model,
        arguments,
        lambda samples: collate([each["input_ids"] for each in samples]),
        train_dataset=[{"input_ids": each} for each in data],
        callbacks=[AfterStep()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    if way.kind == "dsbatch":
        dsbatch.attach_trainer(trainer, speedups=[])
    trainer.train()


@contextmanager
def job(work: Callable[[Connection, str], None], ranks: int = RANKS) -> Iterator[list[Connection]]:
    """Start the ranks. `work` gets a pipe to this process, and a folder. A lone rank has no process group."""

    def rank(number: int, pipe: Connection) -> None:
        if ranks > 1:
            numbers = {"RANK": number, "LOCAL_RANK": number, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            os.environ.update({name: str(value) for name, value in numbers.items()})
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            join_ranks()
        work(pipe, folder)

    port, pipes = free_port(), []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        for number in range(ranks):
            ours, theirs = multiprocessing.Pipe()
            process = multiprocessing.get_context("fork").Process(target=rank, args=(number, theirs))
            process.start()
            theirs.close()
            stack.callback(process.join)
            stack.callback(process.kill)
            pipes.append(ours)
        yield pipes


def race(ways: Sequence[Way], train_one: Training, settling: int, rounds: int, ranks: int = RANKS) -> None:
    def in_turn(way: Way) -> Callable[[Connection, str], None]:
        def work(pipe: Connection, folder: str) -> None:
            train_one(way, folder, lambda: pipe.send(None) or pipe.recv())  # type: ignore[func-returns-value]

        return work

    def step(pipes: list[Connection]) -> float:
        started_at = time.perf_counter()
        for pipe in pipes:
            pipe.send(None)
        for pipe in pipes:
            pipe.recv()
        return time.perf_counter() - started_at

    by_job = np.zeros((len(ways), settling + rounds))
    with ExitStack() as stack:
        jobs = []
        for way in ways:
            jobs.append(stack.enter_context(job(in_turn(way), ranks)))
            for pipe in jobs[-1]:
                pipe.recv()
        for number in range(settling + rounds):
            for index in np.random.RandomState(number).permutation(len(ways)):
                by_job[index, number] = step(jobs[index])
    seconds = {way: by_job[[each == way for each in ways]] for way in ways}
    resampled = settling + np.random.RandomState(0).randint(rounds, size=(2000, rounds))
    ours = seconds[ways[0]].mean(0)
    for way, listed in seconds.items():
        times = listed.mean(0)
        low, high = np.percentile(times[resampled].sum(1) / ours[resampled].sum(1), [2.5, 97.5])
        print(
            f"{way}: {listed[:, settling:].mean(1).round(3)} s a step. The first way is "
            f"{times[settling:].sum() / ours[settling:].sum():.3f} times as fast (95% interval {low:.3f} to "
            f"{high:.3f})."
        )


def with_a_killer(way: Way, room_mib: int) -> str:
    """From the first step on, the kernel refuses a rank more than `room_mib` above what it holds then."""
    data, steps = text(12, 48, 384, SMALL["vocab_size"]), []
    data[-1] = data[-1].repeat(512)[:2048]  # The sampler does not put it in the first step.

    def after_step() -> None:
        if not steps:
            limit = psutil.Process().memory_info().data + room_mib * MIB
            resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))
        steps.append(None)

    def work(pipe: Connection, folder: str) -> None:
        try:
            train(data, way, folder, after_step)
            pipe.send(f"finished {len(steps)} steps")
        except RuntimeError as error:
            pipe.send(f"failed in step {len(steps) + 1}: {one_line(error)}")

    with job(work) as pipes:
        return str(multiprocessing.connection.wait(pipes)[0].recv())  # type: ignore[union-attr]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["uneven", "even", "killer"])
    parser.add_argument("--settling", type=int, default=30, help="the steps before the timed ones")
    parser.add_argument("--rounds", type=int, default=40)
    parser.add_argument("--monitored", type=int, nargs="+", default=[4], help="batch sizes, with dsbatch")
    parser.add_argument("--fixed", type=int, nargs="*", default=[1, 2, 4, 8], help="batch sizes, unmodified")
    parser.add_argument("--rebalanced", type=int, nargs="*", default=[4, 8, 16], help="the same, rebalanced")
    parser.add_argument(
        "--room-mib", type=int, default=400, help="in killer, the memory above the resting one"
    )
    arguments = parser.parse_args()
    ways = [Way(size, "dsbatch") for size in arguments.monitored] + list(map(Way, arguments.fixed))
    data = text(arguments.settling + arguments.rounds + 2, 48, 384, SMALL["vocab_size"])
    if arguments.case == "killer":
        for way in ways:
            print(f"{way}: {with_a_killer(way, arguments.room_mib)}", flush=True)
        return
    if arguments.case == "even":
        data = [each.repeat(16)[:64] for each in data]
    else:
        ways += [Way(size, "batch_rebalance") for size in arguments.rebalanced]
    race(ways, partial(train, data), arguments.settling, arguments.rounds)


if __name__ == "__main__":
    main()

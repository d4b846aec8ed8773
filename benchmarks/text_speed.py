"""A small Llama at ZeRO 2 on text of uneven length: regrouping with no speed-ups, against hand-set batches.

Run it as `deepspeed --num_gpus 2 --module benchmarks.text_speed`. Targets: 1.7 times the tokens a second of
the best fixed micro-batch, and the speed of the Trainer's `batch_rebalance` at its best accumulation. With
`--rare`, one sample in 200 is 40 times the median length, and no step after the first may exceed the budget.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from torch import distributed

from dsbatch.device.memory import make_meter
from dsbatch.gpu_check.uneven_text import GLOBAL_BATCH, fixed, monitored, plain_step, race, start, text, ways
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import join_ranks
from dsbatch.units import MIB

SMALL = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}


def say(line: str) -> None:
    if distributed.get_rank() == 0:
        print(line, flush=True)


def compare(settling: int, rounds: int, micro_batches: Sequence[int], accumulations: Sequence[int]) -> None:
    data = text(settling + rounds, 48, 384, SMALL["vocab_size"])
    records, seconds = race(start(SMALL), data, ways(micro_batches, accumulations), settling, speedups=[])
    tokens = sum(each.tokens or 0 for each in records[settling:])
    say(f"Token budgets: {[each.token_budget for each in records]}")
    say(f"attach pads {1 - tokens / sum(each.padded_tokens or 0 for each in records[settling:]):.0%}.")
    resampled = np.random.RandomState(0).randint(rounds, size=(2000, rounds))
    ours = np.array(seconds["attach"])
    for name, times in seconds.items():
        low, high = np.percentile(np.array(times)[resampled].sum(1) / ours[resampled].sum(1), [2.5, 97.5])
        say(
            f"{name}: {tokens / sum(times):,.0f} tokens/s. attach is {sum(times) / ours.sum():.2f} times as "
            f"fast (95% interval {low:.2f} to {high:.2f})."
        )


def with_rare_samples(steps: int, room_mib: int, *, regroups: bool) -> None:
    data, engine = text(steps, 48, 384, SMALL["vocab_size"], rare=0.005), start(SMALL)
    plain_step(engine, data[:2], fixed(1))
    (meter := make_meter(current_device())).release()
    budget = int(max(world().gather([meter.held_bytes()])[0])) + room_mib * MIB
    length_fn = len if regroups else None
    records = list(monitored(engine, data, memory_budget=budget, length_fn=length_fn, speedups=[]))
    over = [each.step for each in records[1:] if max(each.peak_bytes) > budget]
    long_steps = {index // GLOBAL_BATCH for index, each in enumerate(data) if len(each) > 384}
    say(f"Sizes: {[each.token_budget or each.micro_batch for each in records]}")
    say(
        f"{len(long_steps)} of {steps} steps had a long sample. The budget was {budget // MIB} MiB, and the "
        f"highest peak {max(max(each.peak_bytes) for each in records[1:]) // MIB} MiB. Steps over it: {over}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--settling", type=int, default=30, help="the monitor's steps before the timed ones")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument(
        "--rare", choices=["length_fn", "shapes"], help="how the monitor learns of a long sample"
    )
    parser.add_argument(
        "--room-mib", type=int, default=250, help="with --rare, the budget above the resting memory"
    )
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--accumulations", type=int, nargs="+", default=[2, 3, 4, 5, 6, 8])
    parser.add_argument("--local_rank")
    arguments = parser.parse_args()
    join_ranks()
    if arguments.rare:
        with_rare_samples(arguments.rounds, arguments.room_mib, regroups=arguments.rare == "length_fn")
    else:
        compare(arguments.settling, arguments.rounds, arguments.micro_batches, arguments.accumulations)


if __name__ == "__main__":
    main()

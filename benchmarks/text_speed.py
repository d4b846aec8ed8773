"""A small Llama at ZeRO 2 on text of uneven length: `attach` with a `length_fn` against hand-set batches.

Run it as `deepspeed --num_gpus 2 --module benchmarks.text_speed`. Targets: 1.7 times the tokens a second of
the best fixed micro-batch, and the speed of the Trainer's `batch_rebalance` at its best accumulation. With
`--rare`, one sample in 200 is 40 times the median length, and no step after the first may exceed the budget.
"""

import argparse
import time
from collections.abc import Callable, Generator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import deepspeed
import numpy as np
import torch
from torch import distributed, nn
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.trainer_pt_utils import BatchRebalanceSampler

import dsbatch
from dsbatch.device.memory import make_meter
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.gradients import drop_gradients
from dsbatch.integrations.deepspeed.startup import join_ranks
from dsbatch.monitor.oom import raises_oom
from dsbatch.records.run import Step
from dsbatch.units import MIB

GLOBAL_BATCH = 64
SMALL = {
    "vocab_size": 2048,
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
}
Samples = Sequence[torch.Tensor]
Cut = Callable[[Samples], Sequence[Samples]]
"""From a step's samples to this rank's micro-batches."""


def text(steps: int, median: int, longest: int, vocabulary: int, rare: float = 0) -> list[torch.Tensor]:
    random = np.random.RandomState(0)
    lengths = random.lognormal(np.log(median), 0.8, steps * GLOBAL_BATCH).clip(4, longest).astype(int)
    lengths[random.rand(len(lengths)) < rare] = 40 * median
    return [torch.from_numpy(random.randint(1, vocabulary, length)) for length in lengths]


def collate(samples: Samples) -> dict[str, torch.Tensor]:
    """Padding on the right needs no attention mask in a causal model."""
    tokens = nn.utils.rnn.pad_sequence(list(samples), batch_first=True)
    tokens = nn.functional.pad(tokens, (0, -tokens.shape[1] % 8 * torch.cuda.is_available()))  # Tensor cores.
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def count(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"][:, 1:] != -100).sum())


def forward(engine: Any, batch: dict[str, torch.Tensor]) -> Any:
    return engine(**batch)


def start(shape: dict[str, Any], *, bf16: bool = False) -> Any:
    torch.manual_seed(0)
    with current_device():
        model = LlamaForCausalLM(LlamaConfig(**shape, use_cache=False))
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": 2,
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": 2, "reduce_bucket_size": min(50_000_000, model.num_parameters())},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def fixed(micro_batch: int) -> Cut:
    def cut(samples: Samples) -> list[Samples]:
        own = samples[distributed.get_rank() :: distributed.get_world_size()]
        return [own[first : first + micro_batch] for first in range(0, len(own), micro_batch)]

    return cut


def rebalanced(accumulation: int) -> Cut:
    def cut(samples: Samples) -> list[Samples]:
        sizes = GLOBAL_BATCH, distributed.get_world_size(), accumulation
        sampler = BatchRebalanceSampler(
            list(map(len, samples)), *sizes, shuffle=False, rank=distributed.get_rank()
        )
        return [[samples[index] for index in group] for group in sampler]

    return cut


def plain_step(engine: Any, samples: Samples, cut: Cut) -> None:
    """Plain DeepSpeed, with the token weights that give the same gradient as `attach`."""
    batches, total = list(map(collate, cut(samples))), sum(len(each) - 1 for each in samples)
    for number, batch in enumerate(batches, start=1):
        engine.set_gradient_accumulation_boundary(number == len(batches))
        loss = forward(engine, {name: each.to(engine.device) for name, each in batch.items()}).loss
        engine.backward(loss * count(batch) * engine.dp_world_size / total, scale_wrt_gas=False)
        engine.step()
    float(loss.detach())


def monitored(engine: Any, data: Samples, **options: Any) -> Generator[Step, None, None]:
    functions: dict[str, Any] = {"loss_fn": forward, "collate_fn": collate, "weight_fn": count}
    with dsbatch.attach(engine, data, shuffle=False, **functions, **options) as monitor:
        yield from monitor.epoch()


def say(line: str) -> None:
    if distributed.get_rank() == 0:
        print(line, flush=True)


def race(
    engine: Any, data: Samples, cuts: dict[str, Cut], settling: int, **options: Any
) -> tuple[list[Step], dict[str, list[float]]]:
    """The monitor's records, and the seconds of each way's steps after `settling`. All ways share the engine.

    A way that runs out of memory is left out, which works only at world size 1.
    """
    steps = monitored(engine, data, length_fn=len, **options)
    records = list(islice(steps, settling))
    seconds: dict[str, list[float]] = {name: [] for name in ("attach", *cuts)}
    for number in range(settling, len(data) // GLOBAL_BATCH):
        samples = data[number * GLOBAL_BATCH :][:GLOBAL_BATCH]
        for name in np.random.RandomState(number).permutation(list(seconds)).tolist():
            work = (
                partial(plain_step, engine, samples, cuts[name])
                if name in cuts
                else lambda: records.append(next(steps))
            )
            if torch.cuda.is_available():
                torch.cuda.empty_cache()  # Or the monitor would pay for releasing the other ways' cache.
            world().barrier()
            started_at = time.perf_counter()
            if raises_oom(work):
                drop_gradients(engine)
                del seconds[name]
            else:
                seconds[name].append(max(world().gather([time.perf_counter() - started_at])[0]))
    steps.close()
    return records, seconds


def ways(micro_batches: Sequence[int], accumulations: Sequence[int]) -> dict[str, Cut]:
    cuts = {f"micro-batch {size}": fixed(size) for size in micro_batches}
    return cuts | {f"batch_rebalance, accumulation {each}": rebalanced(each) for each in accumulations}


def compare(settling: int, rounds: int, micro_batches: Sequence[int], accumulations: Sequence[int]) -> None:
    data = text(settling + rounds, 48, 384, SMALL["vocab_size"])
    records, seconds = race(start(SMALL), data, ways(micro_batches, accumulations), settling)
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
    records = list(monitored(engine, data, memory_budget=budget, length_fn=len if regroups else None))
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

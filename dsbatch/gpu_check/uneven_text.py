"""A Llama at ZeRO 2 on text of uneven length, under `attach` and in hand-set micro-batches."""

import time
from collections.abc import Callable, Generator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import deepspeed
import numpy as np
import torch
from torch import distributed, nn
from transformers import LlamaConfig, LlamaForCausalLM, trainer_pt_utils

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.gradients import drop_gradients
from dsbatch.monitor.oom import raises_oom
from dsbatch.records.run import Step

GLOBAL_BATCH = 64
Samples = Sequence[torch.Tensor]
Batching = Callable[[Samples], Sequence[Samples]]
"""From a step's samples to this rank's micro-batches."""


def text(steps: int, median: int, longest: int, vocabulary: int, rare: float = 0) -> list[torch.Tensor]:
    """Samples of log-normal length. A fraction `rare` of them has 40 times the median length."""
    random = np.random.RandomState(0)
    lengths = random.lognormal(np.log(median), 0.8, steps * GLOBAL_BATCH).clip(4, longest).astype(int)
    lengths[random.rand(len(lengths)) < rare] = 40 * median
    return [torch.from_numpy(random.randint(1, vocabulary, length)) for length in lengths]


def collate(samples: Samples) -> dict[str, torch.Tensor]:
    """Padding on the right needs no attention mask in a causal model."""
    tokens = nn.utils.rnn.pad_sequence(list(samples), batch_first=True)
    if torch.cuda.is_available():
        tokens = nn.functional.pad(tokens, (0, -tokens.shape[1] % 8))  # For tensor cores.
    return {"input_ids": tokens, "labels": tokens.masked_fill(tokens == 0, -100)}


def collate_with_mask(samples: Samples) -> dict[str, torch.Tensor]:
    """Packing finds the ends of the samples by the attention mask."""
    batch = collate(samples)
    return batch | {"attention_mask": (batch["input_ids"] != 0).long()}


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


def fixed(micro_batch: int) -> Batching:
    def batching(samples: Samples) -> list[Samples]:
        shard = samples[distributed.get_rank() :: distributed.get_world_size()]
        return [shard[first : first + micro_batch] for first in range(0, len(shard), micro_batch)]

    return batching


def rebalanced(accumulation: int) -> Batching:
    def batching(samples: Samples) -> list[Samples]:
        sizes = GLOBAL_BATCH, distributed.get_world_size(), accumulation
        sampler = trainer_pt_utils.BatchRebalanceSampler(
            list(map(len, samples)), *sizes, shuffle=False, rank=distributed.get_rank()
        )
        return [[samples[index] for index in group] for group in sampler]

    return batching


def ways(micro_batches: Sequence[int], accumulations: Sequence[int]) -> dict[str, Batching]:
    batchings = {f"micro-batch {size}": fixed(size) for size in micro_batches}
    for accumulation in accumulations:
        batchings[f"batch_rebalance, accumulation {accumulation}"] = rebalanced(accumulation)
    return batchings


def plain_step(engine: Any, samples: Samples, batching: Batching) -> None:
    """Plain DeepSpeed, with the token weights that give the same gradient as `attach`."""
    batches = list(map(collate, batching(samples)))
    targets = sum(len(sample) - 1 for sample in samples)
    for number, batch in enumerate(batches, start=1):
        engine.set_gradient_accumulation_boundary(number == len(batches))
        loss = _forward(engine, {name: tensor.to(engine.device) for name, tensor in batch.items()}).loss
        engine.backward(loss * _count_targets(batch) * engine.dp_world_size / targets, scale_wrt_gas=False)
        engine.step()
    float(loss.detach())


def monitored(engine: Any, data: Samples, **options: Any) -> Generator[Step, None, None]:
    functions: dict[str, Any] = {"loss_fn": _forward, "collate_fn": collate, "weight_fn": _count_targets}
    with dsbatch.attach(engine, data, shuffle=False, **functions | options) as monitor:
        yield from monitor.epoch()


def race(
    engine: Any, data: Samples, batchings: Mapping[str, Batching], settling: int, **options: Any
) -> tuple[list[Step], dict[str, list[float]]]:
    """The monitor's records, and the seconds of each way's steps after `settling`. All ways share the engine.

    A way that runs out of memory is left out, which works only at world size 1.
    """
    steps = monitored(engine, data, length_fn=len, **options)
    records = list(islice(steps, settling))

    def take_step(name: str, samples: Samples) -> None:
        if name in batchings:
            plain_step(engine, samples, batchings[name])
        else:
            records.append(next(steps))

    seconds: dict[str, list[float]] = {name: [] for name in ("attach", *batchings)}
    for number in range(settling, len(data) // GLOBAL_BATCH):
        samples = data[number * GLOBAL_BATCH :][:GLOBAL_BATCH]
        for name in np.random.RandomState(number).permutation(list(seconds)).tolist():
            if torch.cuda.is_available():
                torch.cuda.empty_cache()  # Or the monitor would pay for releasing the other ways' cache.
            world().barrier()
            started_at = time.perf_counter()
            if raises_oom(partial(take_step, name, samples)):
                drop_gradients(engine)
                del seconds[name]
            else:
                seconds[name].append(max(world().gather([time.perf_counter() - started_at])[0]))
    steps.close()
    return records, seconds


def _count_targets(batch: dict[str, torch.Tensor]) -> int:
    return int((batch["labels"][:, 1:] != -100).sum())


def _forward(engine: Any, batch: dict[str, torch.Tensor]) -> Any:
    return engine(**batch)

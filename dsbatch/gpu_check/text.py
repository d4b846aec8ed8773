"""Regrouping and the speed-ups against hand-set batches, for a language model on text of uneven length."""

import math

from deepspeed.accelerator import get_accelerator
from transformers import trainer_pt_utils

from dsbatch.device.memory import make_meter
from dsbatch.gpu_check import uneven_text
from dsbatch.gpu_check.models import LLAMA_1B, TINY_LLAMA
from dsbatch.gpu_check.result import CheckResult
from dsbatch.gpu_check.setup import CheckSetup
from dsbatch.integrations.deepspeed.accelerator import current_device
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.units import GIB, format_bytes

_BUDGET_BYTES = 60 * GIB


def llama(setup: CheckSetup) -> CheckResult:
    if not hasattr(trainer_pt_utils, "BatchRebalanceSampler"):
        return CheckResult("skipped", "it needs batch_rebalance. Run: pip install --upgrade transformers")
    meter = make_meter(current_device())
    meter.release()
    if setup.is_small:
        budget = meter.reachable_bytes() * 3 // 4
        shape = TINY_LLAMA
        settling = 2
        data = uneven_text.text(settling + 1, median=8, longest=64, vocabulary=shape["vocab_size"])
        batchings = uneven_text.ways(micro_batches=[32], accumulations=[2])
    elif meter.reachable_bytes() < _BUDGET_BYTES + GIB:
        needed = format_bytes(_BUDGET_BYTES + GIB)
        return CheckResult("skipped", f"it needs {needed} of free GPU memory, or --small")
    else:
        budget = _BUDGET_BYTES
        shape = LLAMA_1B
        settling = 80
        data = uneven_text.text(settling + 5, median=256, longest=2048, vocabulary=shape["vocab_size"])
        batchings = uneven_text.ways(micro_batches=[2, 4, 8], accumulations=[6, 8, 12])
    engine = uneven_text.start(shape, bf16=setup.is_cuda and get_accelerator().is_bf16_supported())
    with meter.limit(budget):
        records, seconds = uneven_text.race(
            engine, data, batchings, settling, memory_budget=budget, collate_fn=uneven_text.collate_with_mask
        )
    stop_engine(engine)
    tokens = sum(step.tokens or 0 for step in records[settling:])
    speeds = {name: tokens / sum(times) for name, times in seconds.items()}
    over_fixed = _speed_up(speeds, "micro-batch")
    over_rebalanced = _speed_up(speeds, "batch_rebalance")
    return CheckResult.against_target(
        setup,
        over_fixed >= 3 and over_rebalanced >= 1,
        f"{speeds['attach']:,.0f} tokens/s: {over_fixed:.2f} times the best fixed micro-batch, and "
        f"{over_rebalanced:.2f} times batch_rebalance",
        "3 and 1",
        tokens_per_second=speeds,
        token_budgets=[step.token_budget for step in records],
        speedups=records[-1].speedups,
        peak_bytes=[step.peak_bytes[0] for step in records],
        replays=sum(step.replays for step in records),
    )


def _speed_up(speeds: dict[str, float], kind: str) -> float:
    """The speed of `attach` over that of the fastest way of this kind, or 0 if all ran out of memory."""
    fastest = max((speed for name, speed in speeds.items() if name.startswith(kind)), default=math.inf)
    return speeds["attach"] / fastest

"""Regrouping by tokens against hand-set batches, for a language model on text of uneven length."""

import math
from pathlib import Path

from dsbatch.device.memory import make_meter
from dsbatch.integrations.deepspeed.accelerator import current_device
from dsbatch.integrations.deepspeed.startup import stop_engine
from dsbatch.units import GIB, format_bytes
from scripts.gpu_check.result import Result

_BUDGET_BYTES = 60 * GIB
_LLAMA_1B = {
    "vocab_size": 128_256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
_TINY = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def llama(device: str, folder: Path) -> Result:
    from benchmarks import text_speed  # It imports transformers, which no other check needs.

    (meter := make_meter(current_device())).release()
    is_real = device == "cuda"
    if is_real and meter.reachable_bytes() < _BUDGET_BYTES + GIB:
        return Result("skipped", f"it needs {format_bytes(_BUDGET_BYTES + GIB)} of free GPU memory")
    shape, median, settling, rounds = (_LLAMA_1B, 256, 20, 5) if is_real else (_TINY, 8, 4, 1)
    data = text_speed.text(settling + rounds, median, 8 * median, shape["vocab_size"])
    engine, cuts = text_speed.start(shape, bf16=is_real), text_speed.ways([2, 4, 8], [6, 8, 12])
    with meter.limit(_BUDGET_BYTES):
        records, seconds = text_speed.race(engine, data, cuts, settling, memory_budget=_BUDGET_BYTES)
    stop_engine(engine)
    tokens = sum(step.tokens or 0 for step in records[settling:])
    speeds = {name: tokens / sum(times) for name, times in seconds.items()}
    fixed, rebalanced = (
        speeds["attach"]
        / max((speed for name, speed in speeds.items() if name.startswith(kind)), default=math.inf)
        for kind in ("micro-batch", "batch_rebalance")
    )
    return Result.against_target(
        device,
        fixed >= 2.2 and rebalanced >= 1,
        f"{speeds['attach']:,.0f} tokens/s: {fixed:.2f} times the best fixed micro-batch, and "
        f"{rebalanced:.2f} times batch_rebalance (targets 2.2 and 1)",
        tokens_per_second=speeds,
        token_budgets=[step.token_budget for step in records],
        peak_bytes=[step.peak_bytes[0] for step in records],
        replays=sum(step.replays for step in records),
    )

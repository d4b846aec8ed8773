"""What ZeRO and half precision cost, measured on real engines.

The engines train a proxy model. Its weights have the proportions of the real model's, are few enough to fit
on any one device, and take almost no computation.
"""

from collections.abc import Sequence
from statistics import median
from typing import Any

import torch
from torch import nn

from dsbatch.cost_model.profile import Sharding
from dsbatch.device.memory import free_bytes, make_meter
from dsbatch.device.timer import now
from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.integrations.deepspeed.startup import bucket_bytes, start_engine, stop_engine
from dsbatch.job_files.settings import Settings, with_options
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY
from dsbatch.units import MIB, format_bytes

_PARAMETERS = {"cpu": (4_000_000, 12_000_000), "cuda": (40_000_000, 120_000_000)}
"""The proxy model has a quarter of the real model's parameters, within these bounds."""
_BYTES_PER_PARAMETER = 48  # The weights, gradients, Adam's state and ZeRO's copies, plus headroom.
_SLACK_BYTES = 128 * MIB  # For the allocator's rounding.
_STEPS = 3


class _Weight(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((count,), 1e-3))

    def forward(self, total: torch.Tensor) -> torch.Tensor:
        return total + self.weight[0] * 1e-3


def proxy_counts(counts: Sequence[int]) -> list[int]:
    """The number of elements in each tensor of the proxy, from those of the model's trainable tensors."""
    least, most = _PARAMETERS[current_device().type]
    most = min(most, least_available_bytes() // (2 * _BYTES_PER_PARAMETER))
    scale = min(1.0, most / sum(counts), max(0.25, least / sum(counts)))
    return [max(1, round(count * scale)) for count in counts]


def least_available_bytes() -> int:
    """The free memory of the rank that has the least."""
    return int(min(world().gather([free_bytes(current_device())])[0]))


def _check_buckets_fit(buckets: int, parameters: int) -> None:
    """An OOM inside an engine would leave the other ranks waiting, so it must be foreseen."""
    available_bytes = least_available_bytes()
    if buckets + _BYTES_PER_PARAMETER * parameters + _SLACK_BYTES > available_bytes:
        raise DsbatchError(
            f"ZeRO's gradient buckets take {format_bytes(buckets)}, which leaves too little of the "
            f"{format_bytes(available_bytes)} that a GPU has free. "
            "Lower zero_optimization.reduce_bucket_size."
        )


def measure_sharding(config: dict[str, Any], settings: Settings, counts: Sequence[int]) -> Sharding:
    """`counts` is from `proxy_counts`."""
    config = with_options(config, settings.options(config)) | {MICRO_KEY: 1, ACCUMULATION_KEY: 2}
    config.pop(GLOBAL_KEY, None)
    if settings.precision == "fp16":
        config["fp16"]["loss_scale"] = 2  # No step may overflow, as it would skip the update that is timed.
    buckets = bucket_bytes(config, settings.precision)
    if buckets:
        _check_buckets_fit(buckets, sum(counts))
    meter = make_meter(current_device())
    meter.release()
    before = meter.held_bytes()
    engine = start_engine(lambda: nn.Sequential(*map(_Weight, counts)), config, is_real=False)
    zero = torch.zeros((), device=engine.device, dtype=engine.get_data_types()[0])

    def micro_step() -> tuple[float, int]:
        meter.start_step()
        start = now()
        engine.backward(engine(zero))
        engine.step()
        return now() - start, meter.peak_bytes() - before

    meter.release()
    steps = [(*micro_step(), *micro_step()) for _ in range(_STEPS)][1:]
    passing, pass_peaks, last, update_peaks = zip(*steps, strict=True)
    meter.release()
    resting = meter.held_bytes() - before
    own = [
        median(passing),
        max(0.0, median(last) - median(passing)),
        resting,
        max(pass_peaks),
        max(update_peaks),
    ]
    pass_seconds, update_seconds, *amounts = (max(0.0, *by_rank) for by_rank in world().gather(own))
    stop_engine(engine)
    resting, pass_bytes, update_bytes = map(int, amounts)
    return Sharding(
        settings.precision,
        settings.zero_stage,
        4 * sum(counts),
        pass_seconds,
        update_seconds,
        resting,
        pass_bytes,
        update_bytes,
        buckets,
    )

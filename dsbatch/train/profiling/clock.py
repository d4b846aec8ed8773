"""Timing work on the device, with every rank as busy as in training."""

import time
from collections.abc import Callable

import torch
from deepspeed.accelerator import get_accelerator
from torch import distributed

from dsbatch.integrations.deepspeed.accelerator import current_device


def now() -> float:
    """The time after synchronising with the device."""
    get_accelerator().synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


def keep_busy_until_all_arrive() -> None:
    """A barrier at which early CPU ranks keep their cores busy.

    An idle core would change the caches and clock speeds of the ranks that are still timing.
    """
    arrived = distributed.all_reduce(torch.zeros(1, device=current_device()), async_op=True)
    if current_device().type == "cpu":
        matrix = torch.ones(512, 512)
        while not arrived.is_completed():
            matrix @ matrix
    arrived.wait()

"""What a step changes before its update: random state and buffers."""

import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from deepspeed.accelerator import get_accelerator
from torch import nn


def random_state() -> dict[str, Any]:
    """In types that `torch.load` takes with `weights_only`."""
    name, key, *rest = np.random.get_state()
    state = {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": (name, torch.from_numpy(np.asarray(key, dtype=np.int64)), *rest),
    }
    if get_accelerator().device_name() == "cuda":
        state["cuda"] = torch.cuda.get_rng_state()
    return state


def set_random_state(state: dict[str, Any]) -> None:
    torch.set_rng_state(state["cpu"].clone())
    random.setstate(state["python"])
    name, key, place, has_gauss, gauss = state["numpy"]
    np.random.set_state((name, key.numpy().astype(np.uint32), place, has_gauss, gauss))
    if "cuda" in state and get_accelerator().device_name() == "cuda":
        torch.cuda.set_rng_state(state["cuda"].clone())


def bookmark(model: nn.Module) -> Callable[[], None]:
    """A function that brings back the present state, as often as it is called."""
    state = random_state()
    buffers = [
        (owner, name, buffer, buffer.clone())
        for owner in model.modules()
        for name, buffer in owner._buffers.items()
        if buffer is not None
    ]

    @torch.no_grad()
    def rewind() -> None:
        set_random_state(state)
        for owner, name, buffer, value in buffers:
            owner._buffers[name] = buffer.copy_(value) if buffer.shape == value.shape else value.clone()

    return rewind

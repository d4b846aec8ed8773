"""Activation checkpointing that does not change a model's results or running statistics."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


def recomputed(module: nn.Module, forward: Callable[[Any], Any], value: Any) -> Any:
    """Run `forward(value)` so that it saves only `value`, and is recomputed during backward."""

    def on_a_copy(value: Any) -> Any:  # An in-place operation would spoil the input of the second run.
        return forward(tree_map_only(torch.Tensor, torch.clone, value))

    return recomputed_without_copy(module, on_a_copy, value)


def recomputed_without_copy(module: nn.Module, forward: Callable[[Any], Any], value: Any) -> Any:
    """As `recomputed`, for a `forward` that leaves `value` as it is."""
    return checkpoint(
        forward, value, use_reentrant=False, context_fn=lambda: (nullcontext(), _SpareBuffers(module))
    )


class _SpareBuffers:
    """Gives recomputation copies of the buffers, so that BatchNorm does not update its statistics twice."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [each for each in module.modules() if each._buffers]

    def __enter__(self) -> None:
        self._real = [dict(owner._buffers) for owner in self._owners]
        for owner, real in zip(self._owners, self._real, strict=True):
            owner._buffers.update(tree_map_only(torch.Tensor, torch.clone, real))

    def __exit__(self, *_: object) -> None:
        for owner, real in zip(self._owners, self._real, strict=True):
            owner._buffers.update(real)

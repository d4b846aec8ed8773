"""Activation checkpointing that leaves the numbers as they are."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint


def recomputed(module: nn.Module, forward: Callable[[Any], Any], value: Any) -> Any:
    """`forward(value)`, which saves nothing but `value`, and runs again in the backward pass."""

    def on_a_copy(value: Any) -> Any:  # An in-place operation would spoil the input of the second run.
        return forward(tree_map_only(torch.Tensor, torch.clone, value))

    return checkpoint(
        on_a_copy, value, use_reentrant=False, context_fn=lambda: (nullcontext(), _SpareBuffers(module))
    )


class _SpareBuffers:
    """Without this, BatchNorm would fold each micro-batch into its running statistics twice."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [each for each in module.modules() if each._buffers]

    def __enter__(self) -> None:
        self._real = [dict(owner._buffers) for owner in self._owners]
        for owner, real in zip(self._owners, self._real, strict=True):
            owner._buffers.update(tree_map_only(torch.Tensor, torch.clone, real))

    def __exit__(self, *_: object) -> None:
        for owner, real in zip(self._owners, self._real, strict=True):
            owner._buffers.update(real)

"""How long one layer takes to train."""

import copy
import time
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from torch.utils._pytree import tree_leaves, tree_map_only

from dsbatch.models.layers import Blueprint, Layer

_REPEATS = 4


def layer_seconds(
    blueprint: Blueprint, index: int, example: Any, micro_batch: int, dtype: torch.dtype
) -> float:
    """The least time of a forward and backward pass, on a copy that is dropped afterwards."""
    accelerator = get_accelerator()
    device = accelerator.current_device_name()
    layer = Layer(blueprint, index)
    layer = (layer if blueprint.is_builtin else copy.deepcopy(layer)).to(device, dtype).train()

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        shape = (micro_batch, *tensor.shape[1:])
        if not tensor.is_floating_point():
            return tensor.expand(shape).to(device)
        values = torch.randn(shape) if tensor.is_meta else tensor.expand(shape)
        return values.to(device, dtype).contiguous().requires_grad_(index > 0)

    batch = tree_map_only(torch.Tensor, widen, example)
    times = []
    for _ in range(_REPEATS):
        accelerator.synchronize()
        start = time.perf_counter()
        outputs = tree_leaves(layer(tree_map_only(torch.Tensor, torch.clone, batch)))
        if learning := [out for out in outputs if isinstance(out, torch.Tensor) and out.requires_grad]:
            torch.autograd.backward(learning, [torch.ones_like(out) for out in learning])
        accelerator.synchronize()
        times.append(time.perf_counter() - start)
    # The first pass chooses kernels, and has no earlier gradient to add to.
    return min(times[1:])

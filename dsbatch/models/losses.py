"""A job's loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dsbatch.factories import import_function


def loss_of(name: str | None, device: torch.device) -> Callable[[Any, Any], torch.Tensor]:
    """The loss function of an output and a target, computed in fp32. With no name it is cross-entropy."""
    function = import_function(name) if name else nn.functional.cross_entropy
    if isinstance(function, type):
        function = function()
    if isinstance(function, nn.Module):  # Such as one with class weights.
        function.to(device)

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    def loss(output: Any, target: Any) -> torch.Tensor:
        value: torch.Tensor = function(*tree_map_only(torch.Tensor, widen, (output, target)))
        return value

    return loss

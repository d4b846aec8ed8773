"""Values between two layers, in a form that a stock pipeline can send.

DeepSpeed needs a gradient for every float tensor that it sends, and reuses its buffers by position whatever
their dtype. So each value is sent as a float tensor of the model's dtype, and gets a gradient, which may be
all zeros. A single activation is sent unchanged.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

Kind = str | torch.dtype
"""One of the constants below, or the dtype of a tensor that is not floating-point."""
LEARNING, FIXED, SIZE = "learning", "fixed", "size"


def receive(value: Any, kinds: Sequence[Kind]) -> tuple[list[Any], list[torch.Tensor]]:
    """The decoded values, and the links that `send` must get so that every value receives a gradient."""
    if list(kinds) == [LEARNING]:
        return [value], []
    link, *tensors = _Enter.apply(kinds, *([value] if len(kinds) == 1 else value))
    return [_decode(tensor, kind) for tensor, kind in zip(tensors, kinds, strict=True)], [link]


def send(values: Sequence[Any], kinds: Sequence[Kind], links: list[torch.Tensor], like: torch.Tensor) -> Any:
    """Encode `values` for the next layer. `links` get zero gradients. `like` has the dtype and device."""
    if list(kinds) == [LEARNING] and not links:
        return values[0]
    tensors = [_encode(value, kind, like) for value, kind in zip(values, kinds, strict=True)]
    sent = _Exit.apply(len(tensors), *tensors, *links, like.new_empty(0, requires_grad=True))
    return sent[0] if len(kinds) == 1 else sent


def finish(output: Any, links: list[torch.Tensor]) -> Any:
    """The last layer's counterpart of `send`: it links the output to `links`, and encodes nothing."""

    def linked(tensor: torch.Tensor) -> Any:
        return _Exit.apply(1, tensor, *links)[0] if links and tensor.is_floating_point() else tensor

    return tree_map_only(torch.Tensor, linked, output)


def _encode(value: Any, kind: Kind, like: torch.Tensor) -> Any:
    if kind == SIZE:
        # The size is sent as a shape, which is read without waiting for the device.
        return like.new_zeros(value + 1)
    if kind in (LEARNING, FIXED, torch.bool):
        return value.to(like.device, like.dtype)
    # Every float type holds a byte exactly.
    return (
        value.flatten()
        .clone(memory_format=torch.contiguous_format)
        .view(torch.uint8)
        .view(*value.shape, value.itemsize)
        .to(like.device, like.dtype)
    )


def _decode(tensor: torch.Tensor, kind: Kind) -> Any:
    if kind == SIZE:
        return len(tensor) - 1
    if isinstance(kind, str):
        return tensor
    if kind == torch.bool:
        return tensor.bool()
    return tensor.to(torch.uint8).flatten().view(kind).view(tensor.shape[:-1])


def _zeros(outline: tuple[torch.Size, torch.dtype, torch.device]) -> torch.Tensor:
    return torch.zeros(outline[0], dtype=outline[1], device=outline[2])


class _Enter(torch.autograd.Function):
    """Its results share memory with its arguments but are not views, so they may be changed in place."""

    @staticmethod
    def forward(ctx: Any, kinds: Sequence[Kind], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.outlines = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]
        results = [tensor.detach() for tensor in tensors]
        ctx.mark_non_differentiable(*(t for t, kind in zip(results, kinds, strict=True) if kind != LEARNING))
        return tensors[0].new_empty(0), *results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if all(gradient is None for gradient in gradients):
            return gradients
        pairs = zip(gradients[1:], ctx.outlines, strict=True)
        return None, *(_zeros(outline) if gradient is None else gradient for gradient, outline in pairs)


class _Exit(torch.autograd.Function):
    """DeepSpeed runs backward once for each tensor of a tuple. This defers the gradients until the last."""

    @staticmethod
    def forward(ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.outlines = [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors[count:]]
        ctx.arrived = {}
        return tuple(tensor.detach() for tensor in tensors[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.arrived |= {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        if len(ctx.arrived) < len(gradients):
            return (None,) * (1 + len(gradients) + len(ctx.outlines))
        arrived, ctx.arrived = ctx.arrived, {}
        return None, *(arrived[index] for index in range(len(gradients))), *map(_zeros, ctx.outlines)

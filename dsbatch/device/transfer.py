"""Sending tensors in nested dicts and lists to one other rank, each with its memory layout."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed
from torch.utils._pytree import tree_map_only


@dataclass(frozen=True)
class _Outline:
    like: torch.Tensor
    """On the meta device."""
    is_on_host: bool


def send_tree(tree: Any, rank: int, device: torch.device) -> None:
    """`rank` must call `receive_tree`. `device` is the one that this rank communicates on."""
    pairs = []

    def outlined(tensor: torch.Tensor) -> _Outline:
        pairs.append((tensor.detach(), like := torch.empty_like(tensor.detach(), device="meta")))
        return _Outline(like, tensor.device.type == "cpu")

    distributed.send_object_list([tree_map_only(torch.Tensor, outlined, tree)], rank, device=device)
    for tensor, like in pairs:
        if tensor.numel():
            distributed.send(_in_memory_order(tensor.to(device), like).contiguous(), rank)


def receive_tree(rank: int, device: torch.device) -> Any:
    def received(outline: _Outline) -> torch.Tensor:
        tensor = torch.empty_like(outline.like, device=device)
        if tensor.numel():
            distributed.recv(_in_memory_order(tensor, outline.like), rank)
        return tensor.cpu() if outline.is_on_host else tensor

    outlines: list[Any] = [None]
    distributed.recv_object_list(outlines, rank, device=device)
    return tree_map_only(_Outline, received, outlines[0])


def _in_memory_order(tensor: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous if `tensor` has the strides of `like`."""
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))

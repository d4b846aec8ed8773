"""Sending tensors in nested dicts and lists to one other rank, each with its memory layout.

Both sides allocate all that they need before the first tensor goes, so the ranks can still agree to give up.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed
from torch.utils._pytree import tree_leaves, tree_map_only

from dsbatch.tensors import is_writable


@dataclass(frozen=True)
class _Outline:
    like: torch.Tensor
    """On the meta device. A sparse or an expanded tensor is here itself, on the host, and is not sent."""
    is_on_host: bool


def outline_of(tree: Any) -> Any:
    """What the other rank needs for `Incoming`. It can be pickled."""

    def outlined(tensor: torch.Tensor) -> _Outline:
        data = tensor.detach()
        return _Outline(
            torch.empty_like(data, device="meta") if is_writable(data) else data.cpu(), data.is_cpu
        )

    return tree_map_only(torch.Tensor, outlined, tree)


class Staging:
    """The device memory for tensors that are not on `device` in one piece. One serves all transfers."""

    def __init__(self, device: torch.device) -> None:
        self.device = torch.device(device)
        self._bytes = torch.empty(0, dtype=torch.uint8, device=device)

    def reserve_for(self, tensor: torch.Tensor) -> None:
        if self._is_needed_for(tensor) and tensor.nbytes > len(self._bytes):
            self._bytes = torch.empty(tensor.nbytes, dtype=torch.uint8, device=self.device)

    def place_for(self, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor itself, if a collective can use it."""
        if not self._is_needed_for(tensor):
            return tensor
        return self._bytes[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)

    def _is_needed_for(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type != self.device.type or not tensor.is_contiguous()


class Outgoing:
    def __init__(self, tree: Any, rank: int, staging: Staging) -> None:
        self._rank, self._staging = rank, staging
        tensors = [leaf.detach() for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]
        self._tensors = [_in_memory_order(tensor) for tensor in tensors if is_writable(tensor)]
        for tensor in self._tensors:
            staging.reserve_for(tensor)

    def run(self) -> None:
        for tensor in self._tensors:
            place = self._staging.place_for(tensor)
            distributed.send(place if place is tensor else place.copy_(tensor), self._rank)


class Incoming:
    def __init__(self, outline: Any, rank: int, staging: Staging) -> None:
        self._rank, self._staging = rank, staging
        self._tensors: list[torch.Tensor] = []
        self.tree = tree_map_only(_Outline, self._allocated, outline)
        """Its tensors have their values after `run`."""

    def run(self) -> None:
        for tensor in self._tensors:
            distributed.recv(place := self._staging.place_for(tensor), self._rank)
            if place is not tensor:
                tensor.copy_(place)

    def _allocated(self, outline: _Outline) -> torch.Tensor:
        device = torch.device("cpu") if outline.is_on_host else self._staging.device
        if not outline.like.is_meta:
            return outline.like.to(device)
        tensor = torch.empty_like(outline.like, device=device)
        self._tensors.append(_in_memory_order(tensor))
        self._staging.reserve_for(self._tensors[-1])
        return tensor


def _in_memory_order(tensor: torch.Tensor) -> torch.Tensor:
    """A view that is contiguous if the tensor is dense, in the order that `empty_like` would give."""
    like = torch.empty_like(tensor, device="meta")
    return tensor.permute(sorted(range(like.dim()), key=like.stride, reverse=True))

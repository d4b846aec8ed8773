"""Tensors that cannot be written in place or sent as they are: sparse ones, and expanded ones."""

import torch


def is_writable(tensor: torch.Tensor) -> bool:
    """False also for an empty tensor, which has nothing to write."""
    if tensor.layout is not torch.strided or tensor.is_meta or not tensor.numel():
        return False
    return all(stride or size == 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))


@torch.no_grad()
def assign(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Give a tensor of any layout that value. No step can write into an expanded one, so it stays."""
    if is_writable(tensor) or tensor.layout is torch.sparse_coo:
        tensor.copy_(value.to(tensor.device) if value.is_sparse else value)


def bytes_of(tensor: torch.Tensor) -> int:
    """For a sparse tensor, those of its values."""
    if tensor.layout is torch.strided:
        return tensor.nbytes
    return (tensor._values() if tensor.is_sparse else tensor.values()).nbytes

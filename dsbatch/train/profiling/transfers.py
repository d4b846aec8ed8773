"""What it costs to send a tensor to the next stage, and to reduce gradients."""

from statistics import median

import torch
from torch import distributed

from dsbatch.cost_model.profile import Transfer
from dsbatch.device.timer import seconds_of
from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.units import MIB


def measure_transfers(gradient_bytes: int) -> list[Transfer]:
    """Time sends and all-reduces of three sizes. The slowest link counts, and one rank has no transfers."""
    if distributed.get_world_size() == 1:
        return []
    largest = min(max(gradient_bytes, 4 * MIB), 64 * MIB)
    return [_transfer(size_bytes) for size_bytes in (1024, MIB, largest)]


def _transfer(size_bytes: int) -> Transfer:
    rank, ranks = distributed.get_rank(), distributed.get_world_size()
    tensor = torch.zeros(size_bytes // 4, device=current_device())

    def exchange(partner: int) -> None:
        for sends in (rank < partner, rank > partner) if 0 <= partner < ranks else ():
            if sends:
                distributed.send(tensor, partner)
            else:
                distributed.recv(tensor, partner)
                tensor.clone()  # The engine clones what it receives too.

    def reduce() -> None:
        flat = torch.cat([tensor]).mul_(1 / ranks)
        distributed.all_reduce(flat)
        tensor.copy_(flat)

    sends, reductions = [], []
    for _ in range(4 if size_bytes > 4 * MIB else 10):
        slowest = 0.0
        for parity in range(min(2, ranks - 1)):  # The links that start at even ranks, then the others.
            world().barrier()
            partner = rank + 1 if rank % 2 == parity else rank - 1
            slowest = max(slowest, seconds_of(lambda: exchange(partner)) / 2)  # noqa: B023
        sends.append(slowest)
        world().barrier()
        reductions.append(seconds_of(reduce))
    send_seconds, reduce_seconds = map(max, world().gather([median(sends[1:]), median(reductions[1:])]))
    return Transfer(size_bytes, send_seconds, reduce_seconds)

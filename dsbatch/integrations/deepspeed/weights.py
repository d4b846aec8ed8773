"""Gathering the model's state from all stages and ZeRO shards."""

from collections.abc import Mapping
from typing import Any

import torch
from deepspeed import comm, zero
from torch import distributed

from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.models.layers import unsplit_state
from dsbatch.tensors import is_writable


@torch.no_grad()
def broadcast_buffers(engine: Any) -> None:
    """Give every data-parallel rank the buffers of the first, whose running statistics are the ones saved."""
    group = engine.data_parallel_group
    if engine.dp_world_size > 1:
        for buffer in filter(is_writable, engine.module.buffers()):
            in_one_piece = buffer.contiguous()
            as_bytes = in_one_piece.flatten().view(torch.uint8)  # NCCL does not know every type.
            comm.broadcast(as_bytes, comm.get_global_rank(group, 0), group=group)
            buffer.copy_(in_one_piece)


def gather_state_dict(engine: Any) -> dict[str, Any]:
    """The weights of an engine made from `layer_specs`, under the unsplit model's names.

    Call it on every rank. Rank 0 gets them, on the CPU, and the others get an empty dict.
    """
    return collect_state(engine, unsplit_state(engine.module))


def collect_state(engine: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    """On rank 0, every stage's `state` on the CPU with half-precision floats widened; elsewhere nothing."""
    rank, is_first_data_rank = distributed.get_rank(), comm.get_rank(engine.data_parallel_group) == 0
    own = {}
    for name, value in state.items():
        if isinstance(value, torch.Tensor):
            with zero.GatheredParameters([value]):  # Does nothing below ZeRO 3.
                if is_first_data_rank:
                    dtype = torch.float32 if value.dtype in (torch.float16, torch.bfloat16) else value.dtype
                    own[name] = value.detach().to("cpu", dtype, copy=True)
                    own[name] = own[name].contiguous() if _is_sent(value) else own[name]
        elif is_first_data_rank:
            own[name] = value

    # Tensors go one at a time, as the whole model need not fit on one device.
    outline = {name: v.to("meta") if _is_sent(v) else v for name, v in own.items()}
    outlines = world().gather_objects(outline)
    if rank > 0:
        for value in own.values():
            if _is_sent(value):
                distributed.send(value.to(engine.device), 0)
        return {}
    for sender, outline in enumerate(outlines[1:], start=1):
        for name, value in outline.items():
            if _is_sent(value):
                value = torch.empty_like(value, device=engine.device)
                distributed.recv(value, sender)
                value = value.cpu()
            own[name] = value
    return own


def _is_sent(value: Any) -> bool:
    """Any other value, a sparse tensor too, is pickled."""
    return isinstance(value, torch.Tensor) and value.layout is torch.strided


def has_finite_weights(engine: Any) -> bool:
    """True if this rank's trainable weights are all finite. At ZeRO 3 those are its partitions."""
    own = (_own_part(each) for each in engine.module.parameters() if each.requires_grad)
    return all(bool(tensor.isfinite().all()) for tensor in own)


def _own_part(parameter: Any) -> Any:
    if (partition := getattr(parameter, "ds_tensor", None)) is None:
        return parameter
    # The padding at the end of the last partitions is never initialised.
    start = comm.get_rank(parameter.ds_process_group) * partition.ds_numel
    return partition[: max(0, parameter.ds_numel - start)]

"""The "nccl" backend: a gloo group under NCCL's name, which takes only the tensors that NCCL takes."""

from collections import Counter
from unittest.mock import patch

import torch
from torch.distributed import ProcessGroup
from torch.distributed import distributed_c10d as c10d

from tests.emulated_gpu import runtime
from tests.emulated_gpu.residence import HOST, name_of, place_of, tensors_in

issued = Counter()
"""The operators that have run over NCCL in this process, by name."""
_group_names = set()
_FLAT = {"_allgather_base_", "_reduce_scatter_base_", "allgather_into_tensor_coalesced_"}
_IN_MEMORY_ORDER = {"send", "recv_", "allreduce_"}


def run(operator, args, kwargs):
    name = operator._opname
    group = next(ProcessGroup.unbox(value) for value in args if isinstance(value, torch.ScriptObject))
    if group.group_name not in _group_names:
        return operator(*args, **kwargs)
    issued[name] += 1
    if name == "barrier":
        runtime.current.synchronize()
        return operator(*args, **kwargs)
    # This all-gather copies its results out of a flat buffer, so they may have any layout.
    for tensor in tensors_in(args[1:] if name == "allgather_" else args):
        _check(tensor, operator)
    if name in _FLAT:  # Only the numbers of elements matter to NCCL. Gloo compares the shapes.
        args = (_flat(args[0]), _flat(args[1]), *args[2:])
    return operator(*args, **kwargs)


def _check(tensor, operator):
    place = place_of(tensor)
    if place == HOST:
        raise RuntimeError(f"No backend type associated with device type cpu (in {operator})")
    if place not in (None, runtime.current.thread.device):
        raise RuntimeError(
            f"Tensor found on device {name_of(place)}, which is not this rank's (in {operator})"
        )
    if tensor.dtype in (torch.int16, torch.uint16):
        raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")
    is_dense = operator._opname in _IN_MEMORY_ORDER and torch.ops.aten.is_non_overlapping_and_dense(tensor)
    if not (is_dense or tensor.is_contiguous()):
        raise ValueError(f"Tensors must be contiguous (in {operator})")


def _flat(value):
    return [tensor.view(-1) for tensor in value] if isinstance(value, list) else value.view(-1)


def patch_distributed(undo):
    make_group = c10d._new_process_group_helper
    object_device = c10d._get_object_coll_device
    barrier = ProcessGroup.barrier

    def make_group_over_gloo(size, rank, ranks, backend, store, name, backend_options=None, **options):
        if backend != "nccl":
            return make_group(size, rank, ranks, backend, store, name, backend_options, **options)
        group, store = make_group(size, rank, ranks, "gloo", store, name, **options | {"device_id": None})
        if group in c10d._world.pg_map:
            c10d._world.pg_map[group] = (backend, store)
            _group_names.add(name)
        return group, store

    def device_for_objects(group=None):
        name = (group or c10d._get_default_group()).group_name
        return "cuda" if name in _group_names else object_device(group)

    def barrier_on_host(group, opts=None):
        opts = opts or c10d.BarrierOptions()
        opts.device = torch.device("cpu")
        return barrier(group, opts)

    undo.enter_context(patch.object(c10d, "_new_process_group_helper", make_group_over_gloo))
    undo.enter_context(patch.object(c10d, "_get_object_coll_device", device_for_objects))
    undo.enter_context(patch.object(ProcessGroup, "barrier", barrier_on_host))
    for name in ("_start_coalescing", "_end_coalescing"):
        undo.enter_context(patch.object(ProcessGroup, name, lambda *_: None))

"""The dispatch mode: it refuses what CUDA's operators refuse, and puts their results on the right GPU."""

import math
import threading
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulated_gpu import nccl, runtime
from tests.emulated_gpu.residence import (
    HOST,
    check_room,
    gpu_among,
    is_pinned,
    name_of,
    pin,
    place_named,
    place_of,
    put,
    storage_of,
    tensors_in,
)

_ACROSS_DEVICES = {
    "copy_",
    "_foreach_copy_",
    "is_same_size",
    "is_set_to",
    "_pack_padded_sequence",
    "_ctc_loss",
}
_MAKE_NOTHING = {"set_", "lift_fresh"}
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_", "_unsafe_index_put"}
_READS = {"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2", "bincount"}
_FACTORIES = {"empty", "zeros", "ones", "full", "new_empty", "new_zeros", "new_ones", "new_full"}
_LARGE_BYTES = 2**24
_CPU = torch.device("cpu")


class _Origin(threading.local):
    """What C++ cannot know, as it takes every tensor for a CPU's."""

    target = None
    """The place that the running Python call names in its `device` argument."""
    inputs = ()
    """The tensors of that call, or the roots of the backward pass. C++ makes its temporaries beside them."""


_origin = _Origin()


@contextmanager
def called_with(inputs, target=None):
    before = _origin.inputs, _origin.target
    _origin.inputs, _origin.target = inputs, target
    try:
        yield
    finally:
        _origin.inputs, _origin.target = before


class Operators(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Skipping would import dynamo, and slow each operator.

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if operator.namespace == "c10d":
                return nccl.run(operator, args, kwargs or {})
            return _run(operator, args, kwargs or {})


def _run(operator, args, kwargs):
    name = operator._opname
    if name in _MAKE_NOTHING:
        return operator(*args, **kwargs)
    inputs = tensors_in([*args, *kwargs.values()])
    places = {place_of(tensor) for tensor in inputs} - {None}
    if len(places) > 1 and name not in _ACROSS_DEVICES:
        _check_devices(operator, args, kwargs)
    source = max(places, default=HOST)
    target = _target(places, kwargs.get("device"))
    if source == HOST and target == HOST:
        return operator(*args, **kwargs)
    if kwargs.get("device") is not None and kwargs["device"].type == "cuda":
        kwargs = kwargs | {"device": _CPU}
    if name == "copy_" and place_of(args[0]) == HOST:
        return _copy_to_host(args[0], args[1], non_blocking=any(args[2:]) or kwargs.get("non_blocking"))
    if name == "_to_copy" and target == HOST:
        copy = operator(*args, **kwargs)
        non_blocking = kwargs.get("non_blocking")
        return _copy_to_host(pin(copy) if non_blocking else copy, args[0], non_blocking)
    if HOST in places and name in ("copy_", "_foreach_copy_", "_to_copy"):
        runtime.current.finish_copies()  # The stream runs this after them.
    if name in _READS:
        runtime.current.read_from_device()
    if name in _FACTORIES and kwargs.get("device", _CPU) == _CPU:
        _check_room_first(target, args, kwargs, inputs)
    result = execute(operator, args, kwargs, target)
    if runtime.current.capture:
        runtime.current.capture.add(operator, args, kwargs, result, target)
    given = [storage_of(tensor) for tensor in inputs if place_of(tensor) == HOST] if HOST in places else []
    for tensor in tensors_in([result]):
        storage = storage_of(tensor)
        if not any(storage is host_storage for host_storage in given):
            put(storage, target)
    return result


def execute(operator, args, kwargs, gpu):
    """Compute an operator's result, with the GPU's random numbers."""
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in operator._opname
    if not is_random:
        return operator(*args, **kwargs)
    if kwargs.get("generator") is not None:
        raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
    return runtime.current.generators[gpu].draw(lambda: operator(*args, **kwargs))


def _target(places, device):
    """Where the operator's results belong."""
    if device is not None and device.type == "cuda":
        return place_named(device)
    if _origin.target is not None and (device is not None or not places):
        return _origin.target
    return max(places) if places else gpu_among(_origin.inputs)


def _copy_to_host(destination, source, non_blocking):
    """After a non-blocking copy, pinned memory holds rubbish until the host has waited for the device."""
    if not (non_blocking and is_pinned(destination)):
        runtime.current.read_from_device()
        return destination.copy_(source)
    values = source.detach().clone()
    memory = destination.data
    memory.fill_(math.nan if memory.is_floating_point() else 85)

    def finish():
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.inference_mode():
            memory.copy_(values)

    runtime.current.unfinished_copies.append(finish)
    return destination


def _check_room_first(gpu, args, kwargs, inputs):
    """A tensor that is too large for the GPU may also be too large for the host."""
    shape = args[1] if inputs else args[0]
    dtype = kwargs.get("dtype") or (inputs[0].dtype if inputs else torch.get_default_dtype())
    size = math.prod(shape) * dtype.itemsize
    if size > _LARGE_BYTES:
        check_room(gpu, size)


def _check_devices(operator, args, kwargs):
    name = operator._opname
    declared = operator._schema.arguments
    values = [*args, *(kwargs.get(argument.name) for argument in declared[len(args) :])]
    lists = [value for value in values if isinstance(value, list | tuple) and tensors_in(value)]
    is_a_loop = name.startswith("_foreach") and len(lists) > 1  # Only the tensors of one turn meet.
    if is_a_loop and all(len(set(map(place_of, turn))) == 1 for turn in zip(*lists, strict=True)):
        return
    places = {
        place_of(tensor)
        for argument, value in zip(declared, values, strict=True)
        for tensor in tensors_in([value])
        if place_of(tensor) != HOST or not _may_be_on_host(name, argument, tensor)
    } - {None}
    if len(places) > 1:
        names = " and ".join(map(name_of, sorted(places, reverse=True)))
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found at least two devices, {names}! "
            f"(in {operator})"
        )


def _may_be_on_host(name, argument, tensor):
    """A GPU's kernel can take indices from the host, and read a scalar from it."""
    if name in _INDEXING and argument.name in ("self", "indices"):
        return argument.name == "indices"
    is_written = argument.alias_info is not None and argument.alias_info.is_write
    return tensor.dim() == 0 and not is_written and name != "stack" and argument.name != "state_steps"

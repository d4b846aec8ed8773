"""The function mode: Python sees `cuda:N`, and C++ is only ever asked for the CPU."""

from contextlib import contextmanager, nullcontext
from types import FunctionType

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.emulated_gpu import runtime
from tests.emulated_gpu.operators import called_with
from tests.emulated_gpu.residence import (
    HOST,
    gpu_among,
    is_on_gpu,
    is_pinned,
    name_of,
    pin,
    place_named,
    place_of,
    put,
    storage_of,
)

_READ_DEVICES = ("torch.distributed", "torch.nn.functional")
"""Modules whose Python functions ask for their tensors' devices, or call back into other code."""
_HANDLERS = {}


class Calls(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if isinstance(function, torch._ops.OpOverload):  # Another dispatch mode passes on a call from C++.
            return function(*args, **kwargs)
        if handler := _HANDLERS.get(function):
            return handler(function, *args, **kwargs)
        if isinstance(function, FunctionType) and function.__module__.startswith(_READ_DEVICES):
            with self:  # A mode is off inside its own handler.
                return torch.overrides.redispatch_function(function, types, args, kwargs)
        return _call(function, args, kwargs)


def _call(function, args, kwargs):
    target = None if kwargs.get("device") is None else place_named(kwargs["device"])
    if target is not None:
        kwargs = kwargs | {"device": "cpu"}
    if kwargs.get("pin_memory"):
        return pin(_call(function, args, kwargs | {"pin_memory": False}))
    inputs = (*args, *kwargs.values())
    autocasts = torch._C._is_any_autocast_enabled() and gpu_among(inputs) != HOST
    with called_with(inputs, target), _cuda_autocast() if autocasts else nullcontext():
        return function(*args, **kwargs)


@contextmanager
def _cuda_autocast():
    """The CPU's autocast stands in for CUDA's, for one call."""

    def configure(is_enabled, dtype):
        torch.set_autocast_enabled("cpu", is_enabled)
        torch.set_autocast_dtype("cpu", dtype)

    before = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    configure(torch.is_autocast_enabled("cuda"), torch.get_autocast_dtype("cuda"))
    try:
        yield
    finally:
        configure(*before)


def _handles(*functions):
    def register(handler):
        _HANDLERS.update(dict.fromkeys(functions, handler))
        return handler

    return register


@_handles(torch.device, torch._C._nn._parse_to)
def _parse(function, *args, **kwargs):
    """A CPU build of PyTorch does not know which kind of device a bare index means."""
    if args and type(args[0]) is int:
        args = (name_of(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = name_of(kwargs["device"])
    return function(*args, **kwargs)


@_handles(Tensor.device.__get__)
def _device(function, tensor):
    return torch.device("cuda", place_of(tensor)) if is_on_gpu(tensor) else function(tensor)


@_handles(Tensor.is_cuda.__get__)
def _is_cuda(function, tensor):
    return is_on_gpu(tensor) or function(tensor)


@_handles(Tensor.is_cpu.__get__)
def _is_cpu(function, tensor):
    return not is_on_gpu(tensor) and function(tensor)


@_handles(Tensor.get_device)
def _get_device(function, tensor):
    return place_of(tensor) if is_on_gpu(tensor) else function(tensor)


@_handles(Tensor.numpy, Tensor.__array__)
def _numpy(function, tensor, *args, **kwargs):
    if is_on_gpu(tensor) and not kwargs.get("force"):
        raise TypeError(
            f"can't convert {name_of(place_of(tensor))} device type tensor to numpy. "
            "Use Tensor.cpu() to copy the tensor to host memory first."
        )
    return _read(function, tensor, *args, **kwargs)


@_handles(Tensor.tolist)
def _read(function, tensor, *args, **kwargs):
    if is_on_gpu(tensor):
        runtime.current.read_from_device()
    return function(tensor, *args, **kwargs)


@_handles(Tensor.pin_memory)
def _pin_memory(function, tensor, device=None):
    return tensor if is_pinned(tensor) else pin(tensor.clone())


@_handles(Tensor.is_pinned)
def _is_pinned(function, tensor, device=None):
    return is_pinned(tensor)


@_handles(Tensor.grad.__set__)
def _set_grad(function, tensor, gradient):
    if gradient is not None and len({place_of(tensor), place_of(gradient)} - {None}) > 1:
        raise RuntimeError("attempting to assign a gradient with another device type to a tensor")
    return function(tensor, gradient)


@_handles(Tensor.__deepcopy__)
def _deepcopy(function, tensor, memo):
    copy = function(tensor, memo)
    put(storage_of(copy), place_of(tensor))
    return copy


@_handles(Tensor.to)
def _to(function, tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = _parse(torch._C._nn._parse_to, *args, **kwargs)
    if args and isinstance(args[0], Tensor):
        place = place_of(args[0])
    else:
        place = place_of(tensor) if device is None else place_named(device)
    if place is None or place == place_of(tensor):
        device = device if place is None else None
        with called_with([tensor]):
            return function(tensor, device, dtype, non_blocking, copy, memory_format=memory_format)
    return _moved(tensor, place, dtype=dtype, non_blocking=non_blocking, memory_format=memory_format)


@_handles(Tensor.cpu)
def _cpu(function, tensor, **kwargs):
    return _to(Tensor.to, tensor, "cpu", **kwargs)


@_handles(Tensor.cuda)
def _cuda(function, tensor, device=None, non_blocking=False, **kwargs):
    return _to(Tensor.to, tensor, "cuda" if device is None else device, None, non_blocking, **kwargs)


@_handles(Tensor.type_as)
def _type_as(function, tensor, other):
    return _to(Tensor.to, tensor, other)


@_handles(Tensor.type)
def _type(function, tensor, dtype=None, non_blocking=False):
    if dtype is None:
        name = function(tensor)
        return name.replace("torch.", "torch.cuda.") if is_on_gpu(tensor) else name
    if isinstance(dtype, torch.dtype):
        return function(tensor, dtype)
    name = dtype if isinstance(dtype, str) else f"{dtype.__module__}.{dtype.__name__}"
    converted = function(tensor, name.replace(".cuda.", "."))
    return _to(Tensor.to, converted, "cuda" if ".cuda." in name else "cpu")


@_handles(torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
def _from_data(function, *args, device=None, requires_grad=False, pin_memory=False, **kwargs):
    """C++ builds these on the host, outside any mode, and then moves them."""
    if device is None:
        place = place_of(args[0]) if isinstance(args[0], Tensor) else HOST
        given = {}
    else:
        place = place_named(device)
        given = {"device": device if place is None else "cpu"}
    with called_with(()):
        made = function(*args, **given, **kwargs)
    if place not in (None, place_of(made)) and place_of(made) is not None:
        made = _moved(made, place)
    if pin_memory:
        pin(made)
    return made.requires_grad_() if requires_grad else made


def _moved(tensor, place, **options):
    if tensor.requires_grad and torch.is_grad_enabled() and place_of(tensor) is not None:
        return _Move.apply(tensor, place, options)
    with called_with((), place):
        return tensor.to("cpu", copy=True, **options)


class _Move(torch.autograd.Function):
    """To C++ a move is a plain copy, whose gradient would stay where it is."""

    @staticmethod
    def forward(context, tensor, place, options):
        context.source = place_of(tensor)
        context.dtype = tensor.dtype
        return _moved(tensor, place, **options)

    @staticmethod
    def backward(context, gradient):
        with torch._C.DisableTorchFunction():
            return _moved(gradient, context.source, dtype=context.dtype), None, None

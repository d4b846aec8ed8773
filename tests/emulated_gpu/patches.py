"""Puts the emulation into torch, and takes it out again.

Most patches replace the C++ functions below `torch.cuda`, so that its own Python runs, and rejects a wrong
name or argument.
"""

import threading
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.parallel import DistributedDataParallel

from tests.emulated_gpu import flash_attention, nccl, runtime, streams
from tests.emulated_gpu.calls import Calls
from tests.emulated_gpu.driver import uuid_of
from tests.emulated_gpu.graphs import Graph
from tests.emulated_gpu.operators import Operators, called_with
from tests.emulated_gpu.residence import HOST, is_on_gpu, name_of, place_named, place_of_storage, put


def patch_torch(machine, undo):
    """Returns the process's `Runtime`. Closing the exit stack `undo` ends the emulation."""
    process = runtime.Runtime(machine)

    def replace(owner, **values):
        undo.enter_context(patch.multiple(owner, create=True, **values))

    replace(runtime, current=process)
    replace(torch._C, **_bindings(process))
    replace(torch.cuda, **_cuda_names(process))
    replace(
        torch.cuda.graphs,
        _cuda_isCurrentStreamCapturing=lambda: process.capture is not None,
        _graph_pool_handle=lambda: (0, 1),
    )
    replace(torch.cuda.nvtx, range_push=lambda message: 0, range_pop=lambda: 0)  # A CPU build lacks these.
    replace(torch.backends.cudnn, is_acceptable=lambda tensor: False)
    replace(torch.Tensor, record_stream=streams.record_stream)  # It checks its stream before any mode runs.
    replace(torch, set_rng_state=_checking_state(torch.set_rng_state))
    replace(torch.serialization, _package_registry=list(torch.serialization._package_registry))
    torch.serialization.register_package(0, _location_of, _restored)
    nccl.patch_distributed(undo)
    for name in ("__init__", "_pre_forward"):
        replace(
            DistributedDataParallel, **{name: _beside_the_weights(getattr(DistributedDataParallel, name))}
        )
    flash_attention.register(undo)
    _keep_modes_on(replace)
    undo.enter_context(_modes())
    return process


def _bindings(process):
    def allocator(index):
        return process.context(index).allocator

    def empty_cache():
        for context in process.contexts.values():
            context.allocator.empty_cache()

    def set_fraction(fraction, index):
        allocator(index).fraction = fraction

    def set_sync_debug_mode(mode):
        process.sync_debug_mode = mode

    return {
        "_cuda_init": process.start,
        "_cuda_getDeviceCount": process.start,
        "_cuda_getArchFlags": lambda: "sm_80",
        "_cuda_getDevice": lambda: process.thread.device,
        "_cuda_setDevice": process.set_device,
        "_cuda_synchronize": process.synchronize,
        "_cuda_getCurrentRawStream": lambda index: 0,
        "_cuda_emptyCache": empty_cache,
        "_host_emptyCache": lambda: None,
        "_cuda_memoryStats": lambda index: allocator(index).statistics(),
        "_cuda_resetPeakMemoryStats": lambda index: allocator(index).reset_peaks(),
        "_cuda_getMemoryFraction": lambda index: allocator(index).fraction,
        "_cuda_setMemoryFraction": set_fraction,
        "_cuda_get_sync_debug_mode": lambda: process.sync_debug_mode,
        "_cuda_set_sync_debug_mode": set_sync_debug_mode,
        "_accelerator_getAccelerator": lambda: torch.device("cuda"),
        "_accelerator_isAllocatorInitialized": lambda: bool(process.contexts),
        "_accelerator_emptyCache": empty_cache,
        "_accelerator_getDeviceStats": lambda index: allocator(index).statistics(),
        "_accelerator_resetPeakStats": lambda index: allocator(index).reset_peaks(),
        "_accelerator_getDeviceIndex": lambda: process.thread.device,
        "_accelerator_setDeviceIndex": process.set_device,
        "_accelerator_getStream": streams.current_stream,
        "_accelerator_synchronizeDevice": lambda index: process.synchronize(),
    }


def _cuda_names(process):
    """What `torch.cuda` binds at its import, or builds on C++ classes."""
    machine = process.machine

    def properties(index):
        return SimpleNamespace(
            name="Emulated GPU",
            uuid=uuid_of(process.machine.visible_gpus()[index]),
            major=8,
            minor=0,
            total_memory=machine.total_bytes,
            multi_processor_count=108,
        )

    return {
        "_initialized": False,
        "_cached_device_count": None,
        "_queued_calls": [],
        "_is_in_bad_fork": process.is_in_bad_fork,
        "_device_count_nvml": process.device_count,
        "_exchange_device": process.set_device,
        "_maybe_exchange_device": process.set_device,
        "_get_device_properties": properties,
        "_cudart": SimpleNamespace(
            cudaMemGetInfo=lambda n: (process.context(n).free_bytes(), machine.total_bytes)
        ),
        "default_generators": process.generators,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "current_stream": streams.current_stream,
        "default_stream": streams.default_stream,
        "set_stream": streams.set_stream,
        "CUDAGraph": Graph,
    }


def _checking_state(set_rng_state):
    def checked(state):
        if is_on_gpu(state):
            raise TypeError("RNG state must be a torch.ByteTensor")
        set_rng_state(state)

    return checked


def _location_of(storage):
    place = place_of_storage(storage)
    return None if place == HOST else name_of(place)


def _restored(storage, location):
    return put(storage, place_named(location)) if location.startswith("cuda") else None


@contextmanager
def _modes():
    torch._C._push_on_torch_function_stack(Calls())
    torch._C._push_on_torch_dispatch_stack(Operators())
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
        torch._C._pop_torch_function_stack()


def _keep_modes_on(replace):
    """Modes belong to a thread, and the function mode is off inside a call that it has passed on."""
    bootstrap = threading.Thread._bootstrap_inner
    run_backward = torch.autograd._engine_run_backward
    set_hooks = saved_tensors_hooks.__init__

    def bootstrap_in_modes(thread):
        with _modes():
            bootstrap(thread)

    def run_backward_in_mode(roots, *args, **kwargs):
        with Calls(), called_with(roots):
            return run_backward(roots, *args, **kwargs)

    def set_hooks_in_mode(hooks, pack_hook, unpack_hook):
        def pack(tensor):
            with Calls():
                return pack_hook(tensor)

        set_hooks(hooks, pack, unpack_hook)

    replace(threading.Thread, _bootstrap_inner=bootstrap_in_modes)
    replace(torch.autograd, _engine_run_backward=run_backward_in_mode)
    replace(saved_tensors_hooks, __init__=set_hooks_in_mode)


def _beside_the_weights(method):
    """DDP's C++ makes its buckets on the device of the weights."""

    def call(ddp, *args, **kwargs):
        module = getattr(ddp, "module", None) or args[0]
        with called_with(list(module.parameters())):
            return method(ddp, *args, **kwargs)

    return call

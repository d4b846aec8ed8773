"""The memory of a run with real CPU tensors. `forks` calls each function in a process of its own."""

import sys
from itertools import accumulate

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.profiler import ProfilerActivity, profile

from dsbatch.fit.hugging_face.need import levels_of
from dsbatch.fit.hugging_face.tracing import calls as tracing
from dsbatch.fit.hugging_face.tracing.allocation_log import AllocationLog
from dsbatch.fit.hugging_face.tracing.engine import build_engine, join_world, take_steps
from dsbatch.fit.hugging_face.tracing.hollow import HollowKernels
from dsbatch.fit.hugging_face.tracing.model import load_config
from dsbatch.fit.hugging_face.tracing.quantized import EightBitAdam, QuantizedLinear
from dsbatch.fit.hugging_face.tracing.recorder import Recorder

CPU = torch.device("cpu")


def trace(run, is_real):
    if is_real:
        HollowKernels.run = lambda self, op, args, kwargs, inputs: op(*args, **kwargs)
    return tracing.trace_of(run)


def peak_with_cpu_kernels(run, is_real):
    """The real peak comes from the allocator's own events, with no dispatch mode. Start-up is left out."""
    config, log = load_config(run.workload, is_cached=True), AllocationLog(1, 1, 0)
    join_world(run.gpus)
    observer = (
        profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        if is_real
        else Recorder(log, HollowKernels(0).run)
    )
    with observer:
        engine = build_engine(run, config)
        with torch.profiler.record_function("steps"):
            take_steps(engine, run, config, CPU, log, 2)
    if not is_real:
        made = log.trace()
        return int(levels_of(made, made.sizes)[made.first_step :].max())
    events = sorted(observer.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    start = next(each.start_ns() for each in events if each.name() == "steps")
    changes = [each for each in events if each.name() == "[memory]"]
    levels = accumulate(each.nbytes() for each in changes)
    return max(level for level, each in zip(levels, changes, strict=True) if each.start_ns() >= start)


def trace_without(name, run):
    owner, _, attribute = name.rpartition(".")
    delattr({"_C": torch._C, "c10d": torch._C._distributed_c10d}[owner], attribute)
    return tracing.trace_of(run)


def real_and_imitated_layer(folder, quantization):
    """For each: the bytes at rest, and whether forward keeps its input."""
    sys.path.append(folder)
    import bitsandbytes

    if quantization.is_int8:
        real = bitsandbytes.nn.Linear8bitLt(512, 1024, bias=False, has_fp16_weights=False).to(CPU)
        scales = [real.weight.SCB]
    else:
        options = {"compress_statistics": quantization.is_double, "quant_type": "nf4"}
        real = bitsandbytes.nn.Linear4bit(512, 1024, bias=False, **options).to(CPU)
        state = real.weight.quant_state
        scales = [state.absmax, state.state2.absmax] if quantization.is_double else [state.absmax]
    imitated = QuantizedLinear(512, 1024, None, quantization, torch.bfloat16)

    def facts(layer, scales):
        values = torch.randn(2, 8, 512, dtype=torch.bfloat16, requires_grad=True).clone()
        storage = StorageWeakRef(values.untyped_storage())
        output = layer(values)
        del values
        return sum(tensor.nbytes for tensor in (layer.weight, *scales)), not storage.expired(), output.shape

    return facts(real, scales), facts(imitated, [imitated.scales])


def real_and_imitated_state_bytes(folder):
    sys.path.append(folder)
    import bitsandbytes

    found = []
    for kind in bitsandbytes.optim.AdamW8bit, EightBitAdam:
        weights = [torch.nn.Parameter(torch.ones(size)) for size in (100, 100_000)]
        sum(weight.sum() for weight in weights).backward()
        optimizer = kind(weights)
        optimizer.step()
        states = optimizer.state.values()
        found.append(
            sum(state[name].nbytes for state in states for name in state if name.startswith(("state", "abs")))
        )
    return found

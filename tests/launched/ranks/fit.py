"""The memory of a run with real CPU tensors. `forks` calls each function in a process of its own."""

from itertools import accumulate

import torch
from torch.profiler import ProfilerActivity, profile

from dsbatch.fit.hugging_face.need import levels_of
from dsbatch.fit.hugging_face.tracing import calls as tracing
from dsbatch.fit.hugging_face.tracing.allocation_log import AllocationLog
from dsbatch.fit.hugging_face.tracing.engine import build_engine, join_world, take_steps
from dsbatch.fit.hugging_face.tracing.hollow import HollowKernels
from dsbatch.fit.hugging_face.tracing.model import load_config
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

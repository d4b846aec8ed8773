"""Dropping the gradients of a step that was cut off, wherever in forward or backward that happened."""

import gc
import inspect
from typing import Any

from deepspeed.runtime.zero.parameter_offload import FWD_MODULE_STACK, DeepSpeedZeRoOffload
from deepspeed.runtime.zero.partition_parameters import free_param

from dsbatch.integrations.deepspeed.fewer_collectives import forget_prefetch_trace


def drop_gradients(engine: Any) -> None:
    """Also resets the other state that such a step leaves behind. It runs no collective."""
    optimizer, stage = engine.optimizer, engine.zero_optimization_stage()
    engine.zero_grad()
    optimizer.zero_grad()
    engine.losses, engine._running_engine_backward = None, False
    if hooks := getattr(optimizer, "_backward_hook_state", None):
        hooks.backward_active_depth = hooks.remaining_grad_acc_hooks = 0
        hooks.reset_for_new_step()
    for timer in engine.timers.timers.values():
        timer.reset()
    if stage == 3:
        _reset_stage_3(optimizer)
    elif hasattr(optimizer, "ipg_buckets"):
        _reset_stage_1_and_2(optimizer)
    gc.collect()
    if FWD_MODULE_STACK:
        reset_stage_3_engines()


def _reset_stage_1_and_2(optimizer: Any) -> None:
    """These optimizers keep the reduced gradients of earlier micro-batches apart from the parameters."""
    sums = optimizer.all_grad_tensors, optimizer.averaged_gradients
    pending = optimizer.extra_large_param_to_reduce, optimizer.previous_reduced_grads
    for held in (*sums, *pending, *optimizer.ipg_buckets.values()):
        held.clear()
    optimizer.params_already_reduced[:] = [False] * len(optimizer.params_already_reduced)
    optimizer._release_ipg_buffers()
    optimizer.micro_step_id = -1
    if optimizer.cpu_offload:
        _reset_offloaded(optimizer)


def _reset_stage_3(optimizer: Any) -> None:
    for bucket in optimizer.ipg_buckets.values():
        bucket.clear_params()  # `clear` would drop the bucket's buffer too.
    if optimizer.offload_optimizer:
        _reset_offloaded(optimizer)


def reset_stage_3_engines() -> None:
    """The step may have run a second engine, such as a reference model. Each has its model on the stack."""
    FWD_MODULE_STACK[:] = dict.fromkeys(
        each for each in FWD_MODULE_STACK if "ds_inflight_param_registry" in vars(each)
    )
    for module in FWD_MODULE_STACK:
        for gatherer in _gatherers_of(module):
            _release_gathered_weights(gatherer)


def _gatherers_of(module: Any) -> set[Any]:
    """A model has no reference to its engine, but DeepSpeed's hooks on it are closures over the gatherer."""
    hooks = filter(inspect.isfunction, map(inspect.unwrap, module._forward_pre_hooks.values()))
    closures = (hook for hook in hooks if hook.__module__ == DeepSpeedZeRoOffload.__module__)
    owners = {inspect.getclosurevars(hook).nonlocals.get("self") for hook in closures}
    return {owner for owner in owners if owner and owner.module is module}


def _release_gathered_weights(gatherer: Any) -> None:
    """Persistent weights are released too, as the zeros of a rank that failed may have been gathered."""
    gatherer.module.ds_inflight_param_registry.clear()  # Waiting for these would allocate.
    for parameter in gatherer.module.parameters():
        parameter.ds_active_sub_modules.clear()
        free_param(parameter)
    for module in gatherer.module.modules():
        module.applied_pre_backward_ref_cnt = module.ds_grads_remaining = 0
        vars(module).get("ds_recompute_parameters", set()).clear()
        if hasattr(module._parameters, "_in_forward"):
            module._parameters._in_forward = False
    forget_prefetch_trace(gatherer)
    coordinator = gatherer.get_param_coordinator()
    coordinator._clear_trace_structures()
    coordinator._PartitionedParameterCoordinator__active_backward_submodules.clear()


def _reset_offloaded(optimizer: Any) -> None:
    """The sets, which vary by version, name the parameters whose CPU buffer has a gradient to add to."""
    for name, value in vars(optimizer).items():
        if name.startswith("_offload_") and name.endswith("_ids"):
            value.clear()
    optimizer.reset_cpu_buffers()

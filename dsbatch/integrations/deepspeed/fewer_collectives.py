"""Trading memory for collectives at ZeRO 2 and 3: one reduction a step, and weights that stay gathered."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

from dsbatch.overrides import override

_HOLDER = -1
"""In place of a module's id. ZeRO 3 releases no weight that has a holder."""
_MOST_LIVE = "_PartitionedParameterCoordinator__max_n_available_params"


def unsharded_gradient_bytes(engine: Any) -> int:
    """What `reducing_once` holds, or 0 if it cannot be used."""
    weight_type, sum_type = engine.get_data_types()
    is_usable = (
        engine.dp_world_size > 1
        and engine.zero_optimization_stage() >= 2
        and hasattr(engine.optimizer, "_coalesce_grad_reduction")
        and not engine.zero_offload_optimizer()
        and sum_type in (None, weight_type)  # The micro-batches' gradients are summed in the weights' type.
    )
    trainable = (parameter for parameter in engine.module.parameters() if parameter.requires_grad)
    return sum(map(_whole_bytes, trainable)) if is_usable else 0


def unsharded_weight_bytes(engine: Any) -> int:
    """What `keeping_gathered` holds for all weights, or 0 if it cannot be used."""
    is_usable = engine.dp_world_size > 1 and engine.zero_optimization_stage() == 3
    return sum(map(_whole_bytes, engine.module.parameters())) if is_usable else 0


@contextmanager
def reducing_once(engine: Any) -> Iterator[None]:
    """Reduce the gradients of all the block's backward passes at its end, unless it fails."""
    with ExitStack() as undo, engine.coalesce_grad_reduction():
        try:
            yield
        except BaseException:
            # DeepSpeed would reduce even now, while the other ranks may be in another collective.
            names = "_flush_coalesced_reduction_zero12", "_flush_coalesced_reduction_zero3"
            override(undo, engine, **dict.fromkeys(names, lambda *_: None))
            raise
    engine.set_gradient_accumulation_boundary(True)


@contextmanager
def keeping_gathered(engine: Any, room_bytes: float) -> Iterator[None]:
    """Weights of up to that many bytes stay gathered once they are used. The update releases them."""
    kept = []
    for parameter in engine.module.parameters():
        if _whole_bytes(parameter) <= room_bytes:
            room_bytes -= _whole_bytes(parameter)
            parameter.ds_active_sub_modules.add(_HOLDER)
            kept.append(parameter)
    coordinator = engine.optimizer.parameter_offload.get_param_coordinator()
    # ZeRO 3 would stop prefetching once the kept weights reach stage3_max_live_parameters.
    most_live = getattr(coordinator, _MOST_LIVE) + sum(parameter.ds_numel for parameter in kept)
    try:
        with patch.object(coordinator, _MOST_LIVE, most_live):
            yield
    finally:
        for parameter in kept:
            parameter.ds_active_sub_modules.discard(_HOLDER)


def forget_prefetch_trace(gatherer: Any) -> None:
    """ZeRO 3 caches which weights it keeps from forward to backward. Call it on all ranks, between steps."""
    coordinator = gatherer.get_param_coordinator()
    if not coordinator.is_invalid_trace():
        coordinator._invalidate_trace()


def _whole_bytes(parameter: Any) -> int:
    return int(getattr(parameter, "ds_numel", parameter.numel()) * parameter.element_size())

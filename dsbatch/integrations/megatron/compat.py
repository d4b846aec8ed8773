"""Finding out, before any step, whether this Megatron has the internals that dsbatch uses."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from megatron.core import parallel_state, tensor_parallel
from megatron.core.pipeline_parallel import schedules
from torch import nn

_NAMES = {
    parallel_state: ("_GLOBAL_MEMORY_BUFFER", "get_tensor_model_parallel_src_rank"),
    schedules: ("forward_step", "backward_step", "forward_step_calc_loss"),
    tensor_parallel: ("get_cuda_rng_tracker",),
}
_OF_DDP = "expert_parallel_bucket_groups", "zero_grad_buffer", "start_param_sync", "ddp_config"
_OF_A_BUCKET_GROUP = "grad_reduce_handle", "param_gather_handle", "per_param_grad_ready_counts"


def missing_internal(chunks: Sequence[nn.Module]) -> str | None:
    return next(_missing_names(chunks), None) or missing_parameter(
        schedules.forward_step_calc_loss, "model", "output_tensor", "loss_func", "config"
    )


def missing_parameter(function: Callable[..., Any], *names: str) -> str | None:
    parameters = inspect.signature(function).parameters
    return next((f"{name} in {function.__name__}" for name in names if name not in parameters), None)


def of_another_version(missing: str) -> str:
    return f"a version of Megatron that has no {missing}"


def _missing_names(chunks: Sequence[Any]) -> Iterator[str]:
    expected: list[tuple[Any, Sequence[str]]] = list(_NAMES.items())
    for chunk in chunks:
        if hasattr(chunk, "zero_grad_buffer"):
            expected.append((chunk, ("bucket_groups", *_OF_DDP)))
            expected += [(group, _OF_A_BUCKET_GROUP) for group in getattr(chunk, "bucket_groups", ())]
    return (name for owner, names in expected for name in names if not hasattr(owner, name))

"""Gradient clipping in fp32 at ZeRO 0, in a few kernels where DeepSpeed has two for each parameter."""

from functools import partial
from typing import Any

import torch
from deepspeed import comm
from deepspeed.runtime.utils import is_model_parallel_parameter


def clip_all_at_once(engine: Any) -> None:
    """A model with experts keeps DeepSpeed's clipping, as its ranks do not have the same gradients."""
    if not engine.has_moe_layers:
        engine.clip_fp32_gradients = partial(_clip, engine)


@torch.no_grad()
def _clip(engine: Any) -> Any:
    parameters, grid = [each for each in engine.module.parameters() if each.grad is not None], engine.mpu
    gradients = counted = [each.grad for each in parameters]
    if grid is not None and grid.get_model_parallel_rank():
        counted = [each.grad for each in parameters if is_model_parallel_parameter(each)]
    if not counted or any(each.is_sparse for each in gradients):
        return type(engine).clip_fp32_gradients(engine)
    norm = torch.stack(torch._foreach_norm(counted)).float().square().sum()
    if grid is not None:
        comm.all_reduce(norm, group=grid.get_model_parallel_group())
    norm = norm.sqrt()
    factor = (engine.gradient_clipping() / (norm + 1e-6)).clamp(max=1)
    if factor.is_cuda or factor != 1:  # On a GPU, the test would make the host wait.
        torch._foreach_mul_(gradients, factor)
    return norm

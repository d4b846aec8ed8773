"""A trace with the two behaviours of transformers 5.17 that take more memory than its newest releases do.

The measured and the published peaks come from that release or from earlier ones.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.integrations import sdpa_attention
from transformers.modeling_layers import GradientCheckpointingLayer

from dsbatch.fit.hugging_face.trace import AllocationTrace, RankRun
from dsbatch.fit.hugging_face.tracing import calls
from dsbatch.fit.hugging_face.tracing.engine import build_engine
from dsbatch.job_files.deepspeed.rules import zero_stage


def trace_of(run: RankRun) -> AllocationTrace:
    def build_with_older_checkpointing(*args: Any) -> Any:
        engine = build_engine(*args)
        checkpoint_around_hooks(engine.module)
        return engine

    keep_bias_layout()
    if run.workload.lora and run.workload.checkpointing and run.is_reentrant and zero_stage(run.config) == 3:
        calls.build_engine = build_with_older_checkpointing
    return calls.trace_of(run)


def keep_bias_layout() -> None:
    """Leave a position bias, such as T5's, in its own layout, which no fused attention kernel takes."""
    if not (to_mask := getattr(sdpa_attention, "create_position_bias_mask", None)):
        return

    def without_copy(*args: Any, **kwargs: Any) -> Any:
        Tensor.contiguous = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]
        try:
            return to_mask(*args, **kwargs)
        finally:
            del Tensor.contiguous

    vars(sdpa_attention)["create_position_bias_mask"] = without_copy


def checkpoint_around_hooks(model: nn.Module) -> None:
    """Checkpoint a layer together with its hooks.

    ZeRO 3 then credits the frozen weights that a recomputation gathers to the whole model, and releases them
    only at the end of backward.
    """
    if "__call__" in vars(GradientCheckpointingLayer):
        return
    layers = {each for each in model.modules() if isinstance(each, GradientCheckpointingLayer)}
    layers = {each for each in layers if each.gradient_checkpointing}
    for layer in layers:
        layer.gradient_checkpointing = False

    def call(layer: Any, *args: Any, **kwargs: Any) -> Any:
        plain = partial(nn.Module.__call__, layer, **kwargs)
        return layer._gradient_checkpointing_func(plain, *args) if layer in layers else plain(*args)

    GradientCheckpointingLayer.__call__ = call  # type: ignore[method-assign]

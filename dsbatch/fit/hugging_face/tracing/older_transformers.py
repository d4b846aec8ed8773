"""Behaviours of transformers 5.17 that its newest releases no longer have.

The job may well run on another release than the estimate, so the trace takes the behaviour that costs more
memory, and accepts what either release accepts.
"""

from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import sdpa_attention
from transformers.modeling_layers import GradientCheckpointingLayer

from dsbatch.fit.hugging_face.workload import Caveat, Workload

_FUSED_BIAS = Caveat("the fused attention that the newest transformers gets for a position bias", "lower")


def keep_bias_layout(caveats: list[Caveat]) -> None:
    """Leave a position bias, such as T5's, in its own layout, which no fused attention kernel takes."""
    if not (to_mask := getattr(sdpa_attention, "create_position_bias_mask", None)):
        return

    def without_copy(*args: Any, **kwargs: Any) -> Any:
        Tensor.contiguous = lambda tensor: tensor  # type: ignore[assignment, method-assign, misc]
        try:
            mask = to_mask(*args, **kwargs)
        finally:
            del Tensor.contiguous
        if mask.stride(-1) != 1 and _FUSED_BIAS not in caveats:
            caveats.append(_FUSED_BIAS)
        return mask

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


def allow_sdpa_with_softcap(workload: Workload, config: Any) -> None:
    """The older release ignores Gemma 2's cap on attention logits under sdpa, and the newer refuses sdpa."""
    if workload.attention == "sdpa" and getattr(
        text := config.get_text_config(), "attn_logit_softcapping", None
    ):
        text.attn_logit_softcapping = None
        PreTrainedModel._sdpa_can_dispatch = lambda *args, **kwargs: True  # type: ignore[method-assign]

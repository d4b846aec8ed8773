"""Layers as DeepSpeed's `LayerSpec`s, so that a rank builds only those of its own stage."""

import copy
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.pipe import LayerSpec, TiedLayerSpec
from torch import nn

from dsbatch.errors import SettingError
from dsbatch.models.layers import Layer, LayerPlan, TiedLayers, run_tied
from dsbatch.models.tracing.convert import convert
from dsbatch.models.trial import HOST

Builder = Callable[[int, dict[int, Any]], Layer]
"""Builds the layer of that index. Calls with the same `deepcopy` memo keep tied parameters tied."""


def layer_specs(model: nn.Module, example: Any) -> list[LayerSpec]:
    """The model as layers for a stock `PipelineModule`, at any micro-batch.

    The layers get copies of the model's weights when they are built. `gather_state_dict` brings them back.

    Args:
        example: a batch of the model's input: a tensor, or a tuple of its arguments.
    """
    if not isinstance(model, nn.Module):
        raise SettingError(f"layer_specs takes an nn.Module, not a {type(model).__name__}.")
    plans = convert(model, example, type(model).__name__, _training_device(model))
    return specs_of(plans, lambda index, memo: Layer(plans[index], copy.deepcopy(plans[index].parts, memo)))


def _training_device(model: nn.Module) -> torch.device:
    """The device that DeepSpeed will choose, which need not be the current one before it has an engine."""
    if any(parameter.is_meta for parameter in model.parameters()):
        return torch.device("meta")
    if get_accelerator().device_name() != "cuda" or not torch.cuda.is_available():
        return HOST
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def specs_of(plans: Sequence[LayerPlan], build: Builder) -> list[LayerSpec]:
    specs = [_Spec(index, build) for index in range(len(plans))]
    for group in _tied_groups(plans):
        shared = [name for name, p in _Skeleton(plans, group).named_parameters() if p.requires_grad]
        for index in group:
            # DeepSpeed's checkpoints save a tied module only from a layer that has no `forward_fn`.
            run = None if index == group[0] else partial(run_tied, index=index)
            specs[index] = _TiedSpec(group, build, run, shared)
    return list(specs)


class _Spec(LayerSpec):  # type: ignore[misc]
    def __init__(self, index: int, build: Builder) -> None:
        super().__init__(Layer, index)
        self._build = build

    def build(self, log: bool = False) -> nn.Module:
        return self._build(self.module_args[0], {})


class _TiedSpec(TiedLayerSpec):  # type: ignore[misc]
    def __init__(
        self, group: list[int], build: Builder, run: Callable[..., Any] | None, shared: list[str]
    ) -> None:
        super().__init__(f"tied_{group[0]}", TiedLayers, *group, forward_fn=run, tied_weight_attr=shared)
        self._build = build

    def build(self, log: bool = False) -> nn.Module:
        memo: dict[int, Any] = {}
        return TiedLayers({index: self._build(index, memo) for index in self.module_args})


class _Skeleton(nn.Module):
    """Names its parameters as `TiedLayers` will, without building or touching anything."""

    def __init__(self, plans: Sequence[LayerPlan], group: list[int]) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({str(index): nn.Module() for index in group})
        for index in group:
            for key, part in plans[index].parts.items():
                setattr(self.layers[str(index)], key, part)


def _tied_groups(plans: Sequence[LayerPlan]) -> list[list[int]]:
    groups: list[tuple[set[int], set[int]]] = []
    for index, plan in enumerate(plans):
        layers, parameters = {index}, {id(p) for p in plan.parameters if p.requires_grad}
        for other in [group for group in groups if group[1] & parameters]:
            groups.remove(other)
            layers, parameters = layers | other[0], parameters | other[1]
        groups.append((layers, parameters))
    return [sorted(layers) for layers, _ in groups if len(layers) > 1]

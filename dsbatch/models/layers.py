"""Pipeline layers, and their weights under the unsplit model's names."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dsbatch.job_files.settings import Settings
from dsbatch.models import wire
from dsbatch.models.calling import tensors_of
from dsbatch.models.recomputation import recomputed
from dsbatch.models.tracing.partition import Program, parameters_of
from dsbatch.overrides import override


@dataclass(frozen=True)
class LayerPlan:
    programs: dict[bool, Program]
    """The layer's program for training (True) and for evaluation (False)."""
    parts: dict[str, Any]
    """The model's own modules and tensors."""
    names: dict[str, list[str]]
    """Each part's names in the unsplit model."""
    held_in_eval: list[str]
    """Modules that the model's own `train` leaves in evaluation mode."""
    training: bool
    is_traced: bool
    aliases: dict[str, str] = field(default_factory=dict)
    unused: dict[str, Any] = field(default_factory=dict)

    @property
    def parameters(self) -> list[nn.Parameter]:
        return list({id(p): p for part in self.parts.values() for p in parameters_of(part)}.values())

    @property
    def is_frozen(self) -> bool:
        return bool(self.parameters) and not any(parameter.requires_grad for parameter in self.parameters)

    def state(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        state = dict(self.unused)
        for key, part in parts.items():
            for name in self.names[key]:
                is_module = isinstance(part, nn.Module)
                state |= (
                    part.state_dict(prefix=name and f"{name}.", keep_vars=True) if is_module else {name: part}
                )
        return state | {alias: state[name] for alias, name in self.aliases.items()}


class Layer(nn.Module):
    """One pipeline layer. Its `parts` are the plan's own modules and tensors, or copies of them."""

    _like: torch.Tensor
    """An empty buffer that tracks the layer's device and dtype."""

    def __init__(
        self,
        plan: LayerPlan,
        parts: Mapping[str, Any],
        settings: Settings | None = None,
        device: torch.device | None = None,
        index: int = 0,
    ) -> None:
        """With no `settings`, the layer is for a stock `PipelineModule`, and its outputs are contiguous."""
        super().__init__()
        self._plan = replace(plan, parts={})  # A copy must not keep the original alive.
        self._settings, self._is_stock = settings or Settings(), settings is None
        self._index = index
        for key, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, key, part)
            else:
                self.register_buffer(key, part, persistent=bool(plan.names[key]))
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        self.register_buffer("_like", like.new_empty(0, device=device or like.device), persistent=False)
        # DeepSpeed cannot run a stage that has nothing to train, so a frozen layer gets a dummy parameter,
        # which stays zero.
        self.anchor = nn.Parameter(self._like.new_zeros(1)) if plan.is_frozen else None
        self.train(plan.training)

    @property
    def device(self) -> torch.device:
        return self._like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._like.dtype

    @property
    def type_name(self) -> str:
        return self._like.type()

    @property
    def largest(self) -> float:
        return torch.finfo(self.dtype).max

    @property
    def _layout(self) -> torch.memory_format:
        return (
            torch.channels_last if self._settings.is_channels_last(self._index) else torch.contiguous_format
        )

    def unsplit_state(self) -> dict[str, Any]:
        return self._plan.state({key: getattr(self, key) for key in self._plan.names})

    def train(self, mode: bool = True) -> "Layer":
        super().train(mode)
        for name in self._plan.held_in_eval:
            self.get_submodule(name).training = False
        return self

    @property
    def is_traced(self) -> bool:
        return self._plan.is_traced

    @property
    def is_checkpointed(self) -> bool:
        return self._settings.checkpointing

    def set_checkpointing(self, undo: ExitStack, *, is_on: bool) -> None:
        override(undo, self, _settings=replace(self._settings, checkpointing=is_on))

    def configure(self, settings: Settings) -> None:
        """Call it after the engine has started, as the engine cannot broadcast channels_last weights."""
        self._settings = settings
        # ZeRO and half precision keep the weights in flat buffers of their own, in contiguous order.
        layout = self._layout if settings.is_plain else torch.contiguous_format
        for parameter in self.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=layout)
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.contiguous(memory_format=layout)

    def forward(self, value: Any, idle: Sequence[torch.Tensor] = ()) -> Any:
        """The `idle` parameters, which this layer does not use, get zero gradients."""
        program, links = self._plan.programs[self.training], list(idle)
        # DeepSpeed casts parameters, and leaves buffers as they are.
        like = next(
            (t for t in chain(self.parameters(), tensors_of(value)) if t.is_floating_point()), self._like
        )
        if like.dtype != self._like.dtype:
            self._like = self._like.to(like.dtype)
        if program.takes is None:
            values = tensors_of(value) if self._plan.is_traced else [value]
        else:
            values, entry = wire.receive(value, program.takes)
            links += entry
        if self._settings.channels_last:
            values = tree_map_only(torch.Tensor, partial(_laid_out, self._layout), values)
        if self._settings.checkpointing and self.training and torch.is_grad_enabled():
            result = recomputed(self, lambda given: program.run(self, *given), values)
        else:
            result = program.run(self, *values)
        links += [] if self.anchor is None else [self.anchor]
        if program.gives is None:
            return wire.finish(result, links)
        if self._is_stock:  # DeepSpeed sends a tensor in its memory order.
            result = tree_map_only(torch.Tensor, torch.Tensor.contiguous, list(result))
        return wire.send(result, program.gives, links, self._like)


class TiedLayers(nn.Module):
    """Layers with tied parameters. A stage that runs one holds all, and DeepSpeed sums their gradients."""

    def __init__(self, layers: Mapping[int, Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleDict({str(index): layer for index, layer in layers.items()})

    def layer(self, index: int | None) -> nn.Module:
        """The layer with that index in the model, or the first of the group for None."""
        return next(iter(self.layers.values())) if index is None else self.layers[str(index)]

    def forward(self, value: Any, index: int | None = None) -> Any:
        layer = self.layer(index)
        own = set(layer.parameters())
        # A parameter with no gradient here would leave the other stage waiting in the all-reduce.
        return layer(value, [p for p in self.parameters() if p.requires_grad and p not in own])


def run_tied(tied: TiedLayers, value: Any, *, index: int) -> Any:
    return tied(value, index)


def layers_of(module: nn.Module) -> list[Layer]:
    """The layers that a pipeline stage, or an `nn.Sequential`, runs."""
    found = []
    step: Any
    for step in getattr(module, "forward_funcs", None) or module.children():
        if isinstance(step, partial) and step.func is run_tied:
            found.append(step.args[0].layer(step.keywords["index"]))
        else:
            found.append(step.layer(None) if isinstance(step, TiedLayers) else step)
    return [layer for layer in found if isinstance(layer, Layer)]


def unsplit_state(module: nn.Module) -> dict[str, Any]:
    """The live tensors of the layers that `module` runs, under their names in the unsplit model."""
    return {name: value for layer in layers_of(module) for name, value in layer.unsplit_state().items()}


def _laid_out(layout: torch.memory_format, tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=layout) if tensor.dim() == 4 else tensor

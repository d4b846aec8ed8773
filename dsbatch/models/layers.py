"""A job's model as DeepSpeed layer specs."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from deepspeed.pipe import LayerSpec
from torch import nn
from torch.utils._pytree import tree_map_only

from dsbatch.errors import DsbatchError
from dsbatch.factories import call_factory
from dsbatch.jobs.settings import Settings
from dsbatch.models import builtin
from dsbatch.models.recomputation import recomputed
from dsbatch.models.splitting import Parts, split


@dataclass(frozen=True)
class Blueprint:
    """A model's layers before a rank builds them."""

    name: str
    layers: list[Parts]
    """A built-in model's are on the meta device, where they take no memory."""
    seed: int
    settings: Settings

    @classmethod
    def of(cls, name: str, num_classes: int, seed: int, settings: Settings | None = None) -> "Blueprint":
        with _seeded(seed):
            if name in builtin.NAMES:
                with torch.device("meta"):
                    model = builtin.build_model(name, num_classes)
            else:
                model = call_factory(name, num_classes=num_classes)
        if not isinstance(model, nn.Module):
            raise DsbatchError(f"{name} returned a {type(model).__name__}. It must return an nn.Module.")
        return cls(name, split(model), seed, settings or Settings())

    @property
    def is_builtin(self) -> bool:
        return self.name in builtin.NAMES

    def specs(self) -> list[LayerSpec]:
        return [LayerSpec(Layer, self, index) for index in range(len(self.layers))]

    def modules(self) -> Iterator[nn.Module]:
        return (module for parts in self.layers for _, part in parts for module in part.modules())

    def parameter_counts(self) -> list[list[int]]:
        """By layer, the elements of each trainable tensor."""
        return [
            [p.numel() for _, part in parts for p in part.parameters() if p.requires_grad]
            for parts in self.layers
        ]

    def trainable(self) -> list[bool]:
        return [bool(counts) for counts in self.parameter_counts()]

    def check_splittable(self) -> None:
        if len(self.layers) == 1:
            raise DsbatchError(
                f"{self.name} cannot be cut into stages. Return an nn.Sequential, whose children become "
                'the layers, or set "stages" to 1.'
            )
        owners: dict[int, int] = {}
        for index, parts in enumerate(self.layers):
            for parameter in (p for _, part in parts for p in part.parameters()):
                if (owner := owners.setdefault(id(parameter), index)) != index:
                    raise DsbatchError(
                        f"Layers {owner} and {index} of {self.name} share a parameter, which a pipeline "
                        'would untie. Put them in one layer, or set "stages" to 1.'
                    )


class Layer(nn.Module):
    """One pipeline layer. Its weights depend on the seed and its index, not on who builds it or when."""

    def __init__(self, blueprint: Blueprint, index: int) -> None:
        super().__init__()
        self.names = [name for name, _ in blueprint.layers[index]]
        self.parts = nn.ModuleList(module for _, module in blueprint.layers[index])
        if blueprint.is_builtin:
            self.parts = copy.deepcopy(self.parts).to_empty(device="cpu")
            with _seeded(blueprint.seed, index):
                builtin.initialise(blueprint.name, self.parts)
        self._settings = blueprint.settings

    def configure(self, settings: Settings) -> None:
        """Call it once the engine has started, which cannot broadcast weights that are channels-last."""
        self._settings = settings
        # ZeRO and half precision keep the weights in flat buffers of their own, in their usual order.
        is_turned = settings.channels_last and not settings.zero_stage and settings.precision == "fp32"
        layout = torch.channels_last if is_turned else torch.contiguous_format
        for parameter in self.parameters():
            if parameter.dim() == 4:
                parameter.data = parameter.data.contiguous(memory_format=layout)
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.contiguous(memory_format=layout)

    def forward(self, value: Any) -> Any:
        if self._settings.channels_last:
            value = tree_map_only(torch.Tensor, _channels_last, value)
        if self._settings.checkpointing and self.training and torch.is_grad_enabled():
            return recomputed(self, self._run, value)
        return self._run(value)

    def _run(self, value: Any) -> Any:
        for part in self.parts:
            value = part(value)
        return value


def _channels_last(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous(memory_format=torch.channels_last) if tensor.dim() == 4 else tensor


def unsplit_state(module: nn.Module) -> dict[str, Any]:
    """The live tensors of the layers inside `module`, under their names in the unsplit model."""
    state: dict[str, Any] = {}
    for layer in module.children():
        if isinstance(layer, Layer):
            for name, part in zip(layer.names, layer.parts, strict=True):
                state |= part.state_dict(prefix=f"{name}." if name else "", keep_vars=True)
    return state


@contextmanager
def _seeded(seed: int, *index: int) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        if index:
            seed = int(np.random.SeedSequence(seed, spawn_key=index).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)
        yield

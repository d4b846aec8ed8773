"""Changing how many of a stage's transformer layers Megatron recomputes."""

from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from dsbatch.models.checkpointing import Block
from dsbatch.models.recomputation import Watcher
from dsbatch.overrides import override


class RecomputedLayers:
    def __init__(self, model: nn.Module) -> None:
        self._stacks = [_Stack(module) for module in model.modules() if type(module) is TransformerBlock]

    @property
    def has_groups(self) -> bool:
        """True if the job recomputes several layers as one. Single layers then save more inputs."""
        return any(stack.has_groups for stack in self._stacks)

    def blocks(self) -> list[Block]:
        """The layers that are recomputed. Megatron takes a stack's first ones, so the last comes first."""
        return [
            Block(partial(_watch, layer), stack.release_one)
            for stack in reversed(self._stacks)
            for layer in reversed(stack.module.layers[: stack.recomputed])
        ]

    def turn_on(self, undo: ExitStack) -> list[Block]:
        """It returns no blocks if the job already recomputes every layer."""
        if all(stack.recomputed == len(stack.module.layers) for stack in self._stacks):
            return []
        for stack in self._stacks:
            override(undo, stack, recomputed=len(stack.module.layers))
        return self.blocks()

    def install(self, undo: ExitStack) -> None:
        """For one step's passes."""
        for stack in self._stacks:
            if stack.recomputed != stack.own_count:
                override(undo, stack.module, forward=partial(stack.forward, stack.module.forward))


class _Stack:
    """The layers of one virtual stage."""

    def __init__(self, module: Any) -> None:
        self.module = module
        config = module.config
        is_on = config.recompute_granularity == "full"
        is_uniform = is_on and config.recompute_method == "uniform"
        self.has_groups = is_uniform and config.recompute_num_layers > 1
        self.own_count = len(module.layers) if is_on else 0
        if is_on and not is_uniform:
            self.own_count = min(self.own_count, config.recompute_num_layers)
        self.recomputed = self.own_count

    def release_one(self, undo: ExitStack) -> None:
        override(undo, self, recomputed=self.recomputed - 1)

    def forward(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Virtual stages may share a config, so it changes only for this call."""
        with ExitStack() as undo:
            override(
                undo,
                self.module.config,
                recompute_granularity="full" if self.recomputed else None,
                recompute_method="block",
                recompute_num_layers=self.recomputed,
            )
            return stock(*args, **kwargs)


def _watch(layer: nn.Module, undo: ExitStack, watcher: Watcher) -> None:
    stock = layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with watcher() if torch.is_grad_enabled() else nullcontext():
            return stock(*args, **kwargs)

    override(undo, layer, forward=forward)

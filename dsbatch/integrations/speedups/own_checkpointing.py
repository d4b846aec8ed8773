"""The layers that a transformers model checkpoints itself, as blocks that can keep their activations."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import nn

from dsbatch.integrations.speedups.findings import CannotCheckpoint
from dsbatch.integrations.speedups.layers import LayerCheckpointing
from dsbatch.models.checkpointing import Block
from dsbatch.models.recomputation import Watcher, watched
from dsbatch.overrides import override
from dsbatch.policy.shape_model import Load


class OwnCheckpointing:
    """The model is changed only inside a step, so that it can be copied and saved between steps."""

    def __init__(self, model: nn.Module) -> None:
        self._layers = LayerCheckpointing(model)
        self._watchers: dict[nn.Module, Watcher] = {}
        self._released = 0

    def blocks(self) -> list[Block]:
        layers = self._layers.own_checkpointed
        if not layers or self._layers.obstacle():
            return []
        return [Block(partial(self._watch, layer), self._release_next) for layer in layers]

    def install(self, undo: ExitStack) -> None:
        """For a step's passes. It raises `CannotCheckpoint`, and so may unwinding `undo`."""
        if not self._watchers and not self._released:
            return
        layers = self._layers
        if cause := layers.obstacle():
            raise CannotCheckpoint(cause)
        plain_layers = layers.own_plain_layers + self._released
        undo.enter_context(layers.watching_settings(plain_layers))
        layers.install(undo, plain_layers, Load(0, 0))
        for layer, watcher in self._watchers.items():
            checkpoint = partial(_watched_inside, layer._gradient_checkpointing_func, watcher)
            override(undo, layer, _gradient_checkpointing_func=checkpoint)

    def _watch(self, layer: nn.Module, undo: ExitStack, watcher: Watcher) -> None:
        override(undo, self, _watchers={**self._watchers, layer: watcher})

    def _release_next(self, undo: ExitStack) -> None:
        override(undo, self, _released=self._released + 1)


def _watched_inside(checkpoint: Any, watcher: Watcher, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return checkpoint(partial(watched, watcher, forward), *args, **kwargs)

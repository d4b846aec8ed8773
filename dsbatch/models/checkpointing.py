"""Turning on activation checkpointing in a model that is already training."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from dsbatch.models.layers import Layer
from dsbatch.models.recomputation import Watcher, recomputed_from_a_copy, watch_recomputation
from dsbatch.overrides import override

_LEAST_BLOCK_MODULES = 3
_UNCHANGING = torch.Tensor, int, float, str, type(None), torch.Size


def is_transformers_layer(module: nn.Module) -> bool:
    """True for a layer that transformers can checkpoint. That library need not be installed."""
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


class Block(NamedTuple):
    """A checkpointed part of a model. Each function holds until the stack that it is given is unwound."""

    watch: Callable[[ExitStack, Watcher], None]
    """Runs the block, and its recomputation, inside the watcher's context."""
    release: Callable[[ExitStack], None]
    """Lets the block keep its activations."""


def checkpointed_layers(model: nn.Module) -> list[Block]:
    """The pipeline layers that are checkpointed. The last comes first, as backward frees it first."""
    return [_layer_block(layer) for layer in reversed(_layers_in(model)) if layer.is_checkpointed]


def turn_on_checkpointing(model: nn.Module, undo: ExitStack) -> list[Block]:
    """Until `undo` is unwound, the returned blocks save only their inputs. The last comes first."""
    if traced := [layer for layer in _layers_in(model) if layer.is_traced]:
        plain = [layer for layer in reversed(traced) if not layer.is_checkpointed]
        for layer in plain:
            layer.set_checkpointing(undo, is_on=True)
        return list(map(_layer_block, plain))
    most_modules = max(_LEAST_BLOCK_MODULES, math.ceil(math.sqrt(_size(model))))
    return _checkpoint_inside(model, most_modules, undo)[::-1]


def _layers_in(model: nn.Module) -> list[Layer]:
    return [module for module in model.modules() if isinstance(module, Layer)]


def _layer_block(layer: Layer) -> Block:
    return Block(partial(watch_recomputation, layer), partial(layer.set_checkpointing, is_on=False))


def _checkpoint_inside(module: nn.Module, most_modules: int, undo: ExitStack) -> list[Block]:
    """Each block has up to `most_modules` modules, unless a larger one has no smaller blocks inside."""
    if type(module).forward is nn.Sequential.forward and "forward" not in vars(module):
        return _checkpoint_sequence(module, most_modules, undo)
    blocks = []
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        is_too_large = _size(child) > most_modules or not is_callable
        if is_too_large and (inner := _checkpoint_inside(child, most_modules, undo)):
            blocks += inner
        elif is_callable and _size(child) > 1:
            release = partial(_set_forward, child, child.forward)
            blocks.append(Block(partial(watch_recomputation, child), release))
            _set_forward(child, partial(_run_block, child, child.forward), undo)
    return blocks


def _checkpoint_sequence(sequence: Any, most_modules: int, undo: ExitStack) -> list[Block]:
    segments: list[nn.Sequential] = []
    inner_blocks: dict[nn.Module, list[Block]] = {}
    for child in sequence:
        if _size(child) > most_modules and (inner := _checkpoint_inside(child, most_modules, undo)):
            segments.append(nn.Sequential(child))
            inner_blocks[segments[-1]] = inner
        elif segments and _size(segments[-1]) + _size(child) <= most_modules:
            segments[-1].append(child)
        else:
            segments.append(nn.Sequential(child))
    if len(segments) < 2 and not inner_blocks:
        return []
    blocks = []
    for segment in segments:
        if segment in inner_blocks:
            blocks += inner_blocks[segment]
        else:
            release = partial(_set_forward, segment, segment.forward)
            blocks.append(Block(partial(watch_recomputation, segment), release))
            _set_forward(segment, partial(_run_block, segment, segment.forward), undo)
    _set_forward(sequence, nn.Sequential(*segments).forward, undo)
    return blocks


def _set_forward(module: nn.Module, forward: Callable[..., Any], undo: ExitStack) -> None:
    override(undo, module, forward=forward)


def _run_block(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not can_recompute([*args, *kwargs.values()]):
        return forward(*args, **kwargs)
    return recomputed_from_a_copy(block, lambda given: forward(*given[0], **given[1]), (args, kwargs))


def can_recompute(arguments: list[Any]) -> bool:
    """Any other argument, such as a cache or DenseNet's list of features, may change before backward."""
    leaves = tree_leaves(tuple(arguments), is_leaf=lambda value: type(value) is not tuple)
    is_repeatable = all(isinstance(leaf, _UNCHANGING) or hasattr(leaf, "is_unchanging") for leaf in leaves)
    return is_repeatable and torch.is_grad_enabled()


def _size(module: nn.Module) -> int:
    """The number of its modules that have none inside."""
    return sum(next(each.children(), None) is None for each in module.modules())

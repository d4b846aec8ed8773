"""Turning on activation checkpointing in a model that is already training."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from dsbatch.models.layers import Layer
from dsbatch.models.recomputation import recomputed_from_a_copy
from dsbatch.overrides import override

_LEAST_BLOCK_MODULES = 3


def is_transformers_layer(module: nn.Module) -> bool:
    """True for a layer that transformers can checkpoint. That library need not be installed."""
    return any(kind.__name__ == "GradientCheckpointingLayer" for kind in type(module).__mro__)


def turn_on_checkpointing(model: nn.Module, undo: ExitStack) -> bool:
    """Until `undo` is unwound, blocks of the model save only their inputs. False if it has no such block."""
    layers = [module for module in model.modules() if isinstance(module, Layer) and module.is_traced]
    if layers:
        return any([layer.turn_on_checkpointing(undo) for layer in layers])  # noqa: C419
    most_modules = max(_LEAST_BLOCK_MODULES, math.ceil(math.sqrt(_size(model))))
    return _checkpoint_inside(model, most_modules, undo)


def _checkpoint_inside(module: nn.Module, most_modules: int, undo: ExitStack) -> bool:
    """Each block has up to `most_modules` modules, unless a larger one has no smaller blocks inside."""
    if type(module).forward is nn.Sequential.forward and "forward" not in vars(module):
        return _checkpoint_sequence(module, most_modules, undo)
    has_blocks = False
    for child in module.children():
        is_callable = type(child).forward is not nn.Module.forward
        is_split = (_size(child) > most_modules or not is_callable) and _checkpoint_inside(
            child, most_modules, undo
        )
        if not is_split and is_callable and _size(child) > 1:
            override(undo, child, forward=partial(_run_block, child, child.forward))
        has_blocks |= is_split or (is_callable and _size(child) > 1)
    return has_blocks


def _checkpoint_sequence(sequence: Any, most_modules: int, undo: ExitStack) -> bool:
    segments: list[nn.Sequential] = []
    split: set[nn.Module] = set()
    for child in sequence:
        if _size(child) > most_modules and _checkpoint_inside(child, most_modules, undo):
            segments.append(nn.Sequential(child))
            split.add(segments[-1])
        elif segments and _size(segments[-1]) + _size(child) <= most_modules:
            segments[-1].append(child)
        else:
            segments.append(nn.Sequential(child))
    if len(segments) < 2 and not split:
        return False
    override(undo, sequence, forward=partial(_run_segments, segments, split))
    return True


def _run_segments(segments: Sequence[nn.Sequential], split: set[nn.Module], value: Any) -> Any:
    for segment in segments:
        is_plain = segment in split or not _can_recompute([value])
        value = segment(value) if is_plain else recomputed_from_a_copy(segment, segment, value)
    return value


def _run_block(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not _can_recompute([*args, *kwargs.values()]):
        return forward(*args, **kwargs)
    return recomputed_from_a_copy(block, lambda given: forward(*given[0], **given[1]), (args, kwargs))


def _can_recompute(arguments: list[Any]) -> bool:
    """Any other argument, such as a cache or DenseNet's list of features, may change before backward."""
    plain_types = torch.Tensor, int, float, str, type(None)
    leaves = tree_leaves(tuple(arguments), is_leaf=lambda value: type(value) is not tuple)
    return torch.is_grad_enabled() and all(isinstance(leaf, plain_types) for leaf in leaves)


def _size(module: nn.Module) -> int:
    """The number of its modules that have none inside."""
    return sum(next(each.children(), None) is None for each in module.modules())

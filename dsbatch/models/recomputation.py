"""Activation checkpointing that does not change a model's results or running statistics."""

import copy
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from dsbatch.overrides import override

_NO_SETTINGS = frozenset(vars(nn.Module())) - {"training"}
ZERO_3_PREFIXES = "ds_", "applied_pre_backward", "_external_params", "_original_parameters"
"""Those of the attributes that ZeRO 3 keeps in a module."""
_MOST_ITEMS = 32
Watcher = Callable[[], AbstractContextManager[None]]


def recomputed(module: nn.Module, forward: Callable[[Any], Any], value: Any) -> Any:
    """Run `forward(value)` so that it saves only `value`, and is recomputed during backward."""

    def on_a_copy(value: Any) -> Any:  # An in-place operation would spoil the input of the second run.
        return forward(_cloned(value))

    return _checkpoint(module, on_a_copy, value)


def recomputed_from_a_copy(module: nn.Module, forward: Callable[[Any], Any], value: Any) -> Any:
    """As `recomputed`, where the caller may change `value` later, or rely on `forward` changing it."""
    first_inputs = [value]
    learns = tree_map(lambda leaf: getattr(leaf, "requires_grad", False), value)

    def as_at_first(leaf: Any, has_gradient: bool) -> Any:
        return leaf.detach().requires_grad_(has_gradient).clone() if isinstance(leaf, torch.Tensor) else leaf

    def run(kept: Any) -> Any:
        return forward(first_inputs.pop() if first_inputs else tree_map(as_at_first, kept, learns))

    return _checkpoint(module, run, _cloned(tree_map_only(torch.Tensor, torch.Tensor.detach, value)))


def watch_recomputation(module: nn.Module, undo: ExitStack, watcher: Watcher) -> None:
    """Until `undo` is unwound, what is recomputed for this module runs inside `watcher()`."""
    override(undo, module, _recomputation_watcher=watcher)


def watched(watcher: Watcher, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with watcher():
        return run(*args, **kwargs)


def _checkpoint(module: nn.Module, run: Callable[[Any], Any], value: Any) -> Any:
    replay = _AsBeforeForward(module)
    if watcher := vars(module).get("_recomputation_watcher"):
        run = partial(watched, watcher, run)
    return checkpoint(run, value, use_reentrant=False, context_fn=lambda: (nullcontext(), replay))


def _cloned(value: Any) -> Any:
    return tree_map_only(torch.Tensor, torch.clone, value)


class _AsBeforeForward:
    """Gives recomputation the state that forward began with, and drops what recomputation does to it.

    That is the buffers, so that BatchNorm does not update its statistics twice; the modules' plain
    attributes; and the random generators that `checkpoint` itself does not restore.
    """

    _MOST_EARLY_VALUES = 2**16
    """A larger buffer is copied only for recomputation, as a copy for each pass would cost too much."""

    def __init__(self, module: nn.Module) -> None:
        self._owners = [each for each in module.modules() if each._buffers]
        self._buffers = [
            tree_map_only(torch.Tensor, self._early_copy, dict(owner._buffers)) for owner in self._owners
        ]
        self._modules = list(module.modules())
        self._settings = list(map(settings_of, self._modules))
        self._random = _host_random_state()

    def __enter__(self) -> None:
        self._real_buffers = [dict(owner._buffers) for owner in self._owners]
        self._real_settings = [  # Not copies, as other code may hold the same list.
            {name: vars(module)[name] for name in settings if name in vars(module)}
            for module, settings in zip(self._modules, self._settings, strict=True)
        ]
        self._real_random = _host_random_state()
        self._set([_cloned(buffers) for buffers in self._buffers], self._settings, self._random)

    def __exit__(self, *_: object) -> None:
        self._set(self._real_buffers, self._real_settings, self._real_random)

    def _early_copy(self, buffer: torch.Tensor) -> torch.Tensor:
        return buffer.clone() if buffer.numel() <= self._MOST_EARLY_VALUES else buffer

    def _set(
        self, buffers: list[dict[str, Any]], settings: list[dict[str, Any]], random_state: tuple[Any, Any]
    ) -> None:
        for module, by_name in zip(self._modules, settings, strict=True):
            vars(module).update(by_name)
        for owner, by_name in zip(self._owners, buffers, strict=True):
            owner._buffers.update(by_name)
        random.setstate(random_state[0])
        np.random.set_state(random_state[1])


def settings_of(module: nn.Module) -> dict[str, Any]:
    """A copy of the module's plain attributes, such as its mode, a count of calls or an adapter's scale."""
    return {
        name: copy.copy(value)
        for name, value in vars(module).items()
        if name not in _NO_SETTINGS and not name.startswith(ZERO_3_PREFIXES) and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list):
        items = value.values() if isinstance(value, dict) else value
        return len(value) <= _MOST_ITEMS and all(isinstance(item, int | float | str) for item in items)
    return isinstance(value, int | float | str)


def _host_random_state() -> tuple[Any, Any]:
    return random.getstate(), np.random.get_state(legacy=False)

"""Checkpointing some of a model's layers and not the others, whichever the job itself checkpoints."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from dsbatch.device.saved_tensors import SavedStorages
from dsbatch.integrations.speedups.findings import CannotCheckpoint, runs_users_code
from dsbatch.models.batch_norm import has_batch_norm
from dsbatch.models.checkpointing import can_recompute, is_transformers_layer
from dsbatch.models.recomputation import settings_of
from dsbatch.overrides import override
from dsbatch.policy.shape_model import Load
from dsbatch.policy.speedups import LayerMemory

_LONGER = 1.5
"""A layer is measured again in a micro-batch that is this much longer, as attention may be quadratic."""
_CHANGED_LAYERS = "your code changes the layers' settings between forward and backward"


class LayerCheckpointing:
    def __init__(self, model: nn.Module) -> None:
        layers = [module for module in model.modules() if is_transformers_layer(module)]
        inner = {module for layer in layers for module in layer.modules() if module is not layer}
        self._layers: list[Any] = [layer for layer in reversed(layers) if layer not in inner]
        """The last comes first, as backward frees its activations first."""
        self._kinds = {layer: _kind_of(layer) for layer in self._layers}
        self._saved_bytes: dict[object, int] = {}
        """By kind of layer, in the micro-batch `_measured_load`."""
        self._measured_load = Load(1, 1)
        self._measured: dict[object, nn.Module] = {}
        """The layer of each kind that the running micro-batch measures."""
        self._pending_bytes: dict[object, int] = {}
        self._are_settings_changed = False

    @property
    def count(self) -> int:
        return len(self._layers)

    @property
    def own_checkpointed(self) -> list[nn.Module]:
        """In the order in which they become plain."""
        return [layer for layer in self._layers if layer.gradient_checkpointing]

    @property
    def own_plain_layers(self) -> int:
        return sum(not layer.gradient_checkpointing for layer in self._layers)

    @property
    def measured_layers(self) -> int:
        is_measured = [self._kinds[layer] in self._saved_bytes for layer in self._in_order()]
        return [*is_measured, False].index(False)

    @property
    def memory(self) -> LayerMemory:
        return LayerMemory(max(self._saved_bytes.values(), default=0), *self._measured_load)

    def obstacle(self) -> str | None:
        modules = [module for layer in self._layers for module in layer.modules()]
        if not modules:
            return "the model has no layers that transformers can checkpoint"
        if has_batch_norm(modules) or any(map(_has_pytorchs_buffers, modules)):
            return "BatchNorm or a module like it updates its statistics again when a layer is recomputed"
        if runs_users_code(modules):
            return "the layers run code of your own, which would run more or less often"
        if any(map(_hides_captured_outputs, self._layers)):
            return "reentrant checkpointing leaves outputs such as a router's logits without a gradient"
        return _CHANGED_LAYERS if self._are_settings_changed else None

    @contextmanager
    def watching_settings(self, plain_layers: int) -> Iterator[None]:
        """For a step's passes. A recomputed layer would not see a setting that held only during forward."""
        layer = self._layers[0]
        seen: list[object] = []

        def note_settings(*_: object) -> None:
            if torch.is_grad_enabled() and (now := _settings_in(layer)) not in seen:
                seen.append(now)

        with layer.register_forward_pre_hook(note_settings):
            yield
        self._are_settings_changed |= seen not in ([], [_settings_in(layer)])
        if self._are_settings_changed and plain_layers != self.own_plain_layers:
            raise CannotCheckpoint(_CHANGED_LAYERS)

    def install(self, undo: ExitStack, plain_layers: int, load: Load) -> None:
        """For one micro-batch's forward and backward. `undo` also ends the measurement of its layers."""
        layers = self._in_order()
        self._plan_measurement(undo, layers[:plain_layers], load)
        for number, layer in enumerate(layers):
            is_plain = number < plain_layers
            if layer.gradient_checkpointing and is_plain:
                released = partial(self._released, layer, layer._gradient_checkpointing_func)
                override(undo, layer, _gradient_checkpointing_func=released)
            elif not layer.gradient_checkpointing and not is_plain:
                override(undo, layer, forward=partial(_recomputed, layer.forward))
            elif layer in self._measured.values():
                override(undo, layer, forward=partial(self._plain, layer, layer.forward))

    def _in_order(self) -> list[Any]:
        """The order in which layers become plain. It starts with those that the job leaves plain."""
        return sorted(self._layers, key=lambda layer: layer.gradient_checkpointing)

    def _plan_measurement(self, undo: ExitStack, plain: list[nn.Module], load: Load) -> None:
        by_kind = {self._kinds[layer]: layer for layer in reversed(plain)}
        has_new_kind = not by_kind.keys() <= self._saved_bytes.keys()
        is_longer = load.length > _LONGER * self._measured_load.length
        is_due = load.tokens and (has_new_kind or (is_longer and by_kind.keys() == self._saved_bytes.keys()))
        self._measured = by_kind if is_due else {}
        self._pending_bytes = dict.fromkeys(self._measured, 0)

        def keep(error_type: object, *_: object) -> None:
            if error_type is None and self._measured:
                self._saved_bytes = self._pending_bytes
                self._measured_load = load

        undo.push(keep)

    def _released(self, layer: nn.Module, own: Any, forward: Callable[..., Any], *args: Any) -> Any:
        # Under reentrant checkpointing a layer with no such input gets no gradient, and that must stay so.
        has_gradient = any(getattr(argument, "requires_grad", False) for argument in args)
        if _is_reentrant(own) and (not has_gradient or _has_captured_outputs(layer)):
            return own(forward, *args)
        return self._plain(layer, forward, *args)

    def _plain(self, layer: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        kind = self._kinds[layer]
        if self._measured.get(kind) is not layer:
            return forward(*args, **kwargs)
        storages = SavedStorages(layer)
        deque(storages.new_in(tree_leaves((args, kwargs, getattr(forward, "keywords", None)))), maxlen=0)
        output = forward(*args, **kwargs)
        self._pending_bytes[kind] += sum(storage.nbytes() for storage in storages.new_in(tree_leaves(output)))
        return output


def _recomputed(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not can_recompute([*args, *kwargs.values()]):
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def _has_pytorchs_buffers(module: nn.Module) -> bool:
    """Such as a spectral norm's vectors, or an observer's range."""
    is_pytorchs = type(module).__module__.startswith("torch.")
    return is_pytorchs and any(buffer is not None for buffer in module._buffers.values())


def _settings_in(layer: nn.Module) -> list[dict[str, Any]]:
    return list(map(settings_of, layer.modules()))


def _is_reentrant(checkpointing: Any) -> bool:
    return getattr(checkpointing, "keywords", {}).get("use_reentrant") is not False


def _hides_captured_outputs(layer: Any) -> bool:
    is_reentrant = layer.gradient_checkpointing and _is_reentrant(layer._gradient_checkpointing_func)
    return bool(is_reentrant and _has_captured_outputs(layer))


def _has_captured_outputs(layer: nn.Module) -> bool:
    """transformers collects them with hooks on a layer's parts, or in older versions by replacing forward."""
    for module in islice(layer.modules(), 1, None):
        code = *module._forward_hooks.values(), vars(module).get("forward")
        if any(str(getattr(each, "__module__", "")).startswith("transformers.") for each in code):
            return True
    return False


def _kind_of(layer: nn.Module) -> object:
    """Layers of one kind save as much for backward."""
    weights = [
        (getattr(weight, "ds_shape", weight.shape), weight.requires_grad) for weight in layer.parameters()
    ]
    return type(layer), *weights

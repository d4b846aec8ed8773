"""A snapshot of the Python state that a user's code keeps, such as counters and lazily set attributes.

dsbatch runs that code more often than the unmodified job does: to check the loss, to collate again, and in
attempts that it drops. Restoring the snapshot keeps those calls from showing.
"""

import io
import itertools
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache, partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from dsbatch.models.recomputation import ZERO_3_PREFIXES

_LIBRARIES = sys.stdlib_module_names | {
    *("accelerate", "bitsandbytes", "datasets", "deepspeed", "dsbatch", "liger_kernel", "numpy", "peft"),
    *("timm", "tokenizers", "torch", "torchvision", "transformers", "trl"),
    *("apex", "megatron", "transformer_engine"),
}
_ENTRY_POINTS = "__call__", "forward", "compute_loss", "training_step", "_prepare_inputs"
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"_buffers"}
GENERATORS = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_MAX_DEPTH = 6
_MAX_VISITED = 32
"""The items of a longer list are not looked into."""
_MAX_ITEMS = 1024
"""Larger containers and tensors are data, and are not copied. Of a longer list, the length is kept."""
_ABSENT = object()


@cache
def is_users(module_name: str | None) -> bool:
    return (module_name or "builtins").partition(".")[0] not in _LIBRARIES


def is_unknown_code(module_name: str | None) -> bool:
    """False for a library, and for the tools whose trainers and loaders have been read."""
    return is_users(module_name) and str(module_name).partition(".")[0] not in ("llamafactory", "swift")


def users_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if is_users(type(module).__module__)]


class UserState:
    """The state that is reachable from the user's objects and functions, and from the model's modules.

    It follows attributes, closures and the globals that a function names. It stays inside the user's own
    project and the packages of the objects that it was given, as other objects may belong to other threads.
    """

    def __init__(self, model: nn.Module | None, *owners: Any) -> None:
        self._entries: list[tuple[Any, dict[Any, Any], bool]] = []
        """A namespace or a dict, its values, and whether those are all that it had."""
        self._cells: list[tuple[CellType, Any]] = []
        self._sequences: list[tuple[Any, int, list[Any] | None]] = []
        self._arrays: list[tuple[Any, Any]] = []
        self._seen: set[int] = set()
        self._generators: list[tuple[Callable[[Any], Any], Any]] = []
        """A function that sets a random generator's state, and that state."""
        self.has_iterator = False
        """True if the state has an iterator, which cannot be restored."""
        roots = [getattr(owner, "data_collator", owner) if _is_wrapper(owner) else owner for owner in owners]
        for module in model.modules() if model is not None else ():
            roots += [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
            # A module's attributes may describe its buffers, as the length of a rope's cache does.
            if is_users(type(module).__module__) or module._buffers:
                roots.append(module)
        self._packages = {_package_of(root) for root in roots} - _LIBRARIES
        for root in roots:
            self._visit(root, 0)

    def has_changed(self) -> bool:
        return (
            any(self._differences(*entry) for entry in self._entries)
            or any(cell.cell_contents is not value for cell, value in self._cells)
            or any(len(sequence) != length for sequence, length, _ in self._sequences)
            or any(_differ(array, saved) for array, saved in self._arrays)
        )

    def restore(self) -> None:
        for owner, values, is_whole in self._entries:
            for name in self._differences(owner, values, is_whole):
                _assign(owner, name, values.get(name, _ABSENT))
        for cell, value in self._cells:
            cell.cell_contents = value
        for sequence, length, items in self._sequences:
            if items is None:
                del sequence[length:]
            elif len(sequence) != length or any(a is not b for a, b in zip(sequence, items, strict=True)):
                sequence.clear()
                (sequence.update if isinstance(sequence, set) else sequence.extend)(items)
        for set_state, state in self._generators:
            set_state(state)
        for array, saved in self._arrays:
            if _differ(array, saved) and array.shape == saved.shape:
                (array.data if isinstance(array, torch.Tensor) else array)[...] = saved

    def _differences(self, owner: Any, values: dict[Any, Any], is_whole: bool) -> list[Any]:
        now = _entries_of(owner)
        names = [*values, *(name for name in now if name not in values)] if is_whole else values
        return [name for name in names if now.get(name, _ABSENT) is not values.get(name, _ABSENT)]

    def _visit(self, value: Any, depth: int) -> None:
        if isinstance(value, int | float | str | None) or depth > _MAX_DEPTH or id(value) in self._seen:
            return
        self._seen.add(id(value))
        if isinstance(value, torch.Tensor | np.ndarray):
            self._keep_array(value)
        elif isinstance(value, GENERATORS) and not isinstance(value, random.SystemRandom):
            self._generators.append(_state_of(value))
        elif isinstance(value, tuple):
            self._visit_all(value[:_MAX_VISITED], depth)
        elif isinstance(value, list | deque | set):
            if len(value) <= _MAX_VISITED:
                self._visit_all(list(value), depth)
            if len(value) <= _MAX_ITEMS or isinstance(value, list):
                self._sequences.append((value, len(value), list(value) if len(value) <= _MAX_ITEMS else None))
        elif isinstance(value, dict):
            if len(value) <= _MAX_ITEMS:
                self._keep_entries(value, depth)
        elif isinstance(value, MethodType):
            self._visit_all([value.__func__, value.__self__], depth)
        elif isinstance(value, partial):
            self._visit_all([value.func, *value.args, *value.keywords.values()], depth)
        elif isinstance(value, FunctionType):
            self._visit_function(value, None, depth)
        elif isinstance(value, Iterator):
            self.has_iterator |= not isinstance(value, io.IOBase | itertools.count)
        elif (isinstance(value, nn.Module) and not depth) or self._is_users_object(value):
            self._visit_object(value, depth)

    def _is_users_object(self, value: Any) -> bool:
        kind = value if isinstance(value, type) else type(value)
        is_own = kind is SimpleNamespace or _package_of(value) in self._packages or _is_local(kind.__module__)
        return is_own and not _holds_data(value)

    def _visit_all(self, values: Iterable[Any], depth: int) -> None:
        for value in values:
            self._visit(value, depth + 1)

    def _visit_object(self, value: Any, depth: int) -> None:
        if hasattr(value, "__dict__"):
            self._keep_entries(value, depth)
        for kind in () if isinstance(value, type) else type(value).__mro__:
            if is_users(kind.__module__) and id(kind) not in self._seen:
                self._seen.add(id(kind))
                self._keep_entries(kind, depth)
                for name in _ENTRY_POINTS:
                    self._visit_function(vars(kind).get(name), kind, depth)

    def _visit_function(self, function: Any, kind: type | None, depth: int) -> None:
        if not isinstance(function, FunctionType):
            return
        self._visit_function(getattr(function, "__wrapped__", None), kind, depth)
        if not is_users(function.__globals__.get("__name__")):
            return
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable has no value yet.
                self._cells.append((cell, cell.cell_contents))
                self._visit(cell.cell_contents, depth + 1)
        names = function.__code__.co_names
        self._visit_all(function.__defaults__ or (), depth)
        used = [function.__globals__.get(name) for name in names]
        modules = [each for each in used if isinstance(each, ModuleType) and _is_local(each.__name__)]
        for namespace in [function.__globals__, *map(vars, modules)]:
            named = {name: namespace[name] for name in names if name in namespace}
            self._entries.append((namespace, named, False))
            self._visit_all(named.values(), depth)
        for method in (getattr(kind, name, None) for name in names) if kind else ():
            if isinstance(method, FunctionType) and id(method) not in self._seen:
                self._seen.add(id(method))
                self._visit_function(method, kind, depth)

    def _keep_entries(self, owner: Any, depth: int) -> None:
        values = dict(_entries_of(owner))
        self._entries.append((owner, values, True))
        self._visit_all(values.values(), depth)

    def _keep_array(self, array: Any) -> None:
        if isinstance(array, np.ndarray):
            if array.size <= _MAX_ITEMS and array.dtype.kind in "biuf" and array.flags.writeable:
                self._arrays.append((array, array.copy()))
        elif type(array) is torch.Tensor and array.layout is torch.strided and not array.is_meta:
            is_small = array.numel() <= _MAX_ITEMS
            if is_small and not array.requires_grad:
                self._arrays.append((array, array.clone()))


def _is_wrapper(owner: Any) -> bool:
    """True for the object in which the Trainer wraps a collator."""
    return type(owner).__name__ == "RemoveColumnsCollator"


@cache
def _is_local(module_name: str) -> bool:
    """True for a module of the user's own project, and false for an installed one."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return bool(path) and is_users(module_name) and "-packages" not in str(path)


def _state_of(generator: Any) -> tuple[Callable[[Any], Any], Any]:
    if isinstance(generator, random.Random):
        return generator.setstate, generator.getstate()
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state"), generator.bit_generator.state
    return generator.set_state, generator.get_state()


def _package_of(value: Any) -> str:
    while isinstance(value, partial):
        value = value.func
    owner = value if isinstance(value, FunctionType | MethodType | type) else type(value)
    return str(owner.__module__).partition(".")[0]


def _holds_data(value: Any) -> bool:
    """True for a dataset or a loader, whose buffers a thread may fill at any time."""
    return isinstance(value, Dataset | Iterable) and not isinstance(value, nn.Module)


def _entries_of(owner: Any) -> Any:
    if isinstance(owner, dict):
        return owner
    if isinstance(owner, type):
        return {name: value for name, value in vars(owner).items() if _is_class_data(name, value)}
    if isinstance(owner, nn.Module):
        return {name: value for name, value in vars(owner).items() if _is_module_data(name)}
    return vars(owner)


def _is_class_data(name: str, value: Any) -> bool:
    return not name.startswith("__") and not hasattr(value, "__get__")


def _is_module_data(name: str) -> bool:
    return name not in _MODULE_INTERNALS and not name.startswith(ZERO_3_PREFIXES)


def _assign(owner: Any, name: Any, value: Any) -> None:
    if isinstance(owner, type):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del (owner if isinstance(owner, dict) else vars(owner))[name]
    else:
        (owner if isinstance(owner, dict) else vars(owner))[name] = value


def _differ(array: Any, saved: Any) -> bool:
    if array.shape != saved.shape:
        return True
    return bool(((array != saved) & ((array == array) | (saved == saved))).any())

"""Recording one real forward pass as a `torch.fx` graph.

fx's own tracer passes proxies, which fail at the first `isinstance` or test of a shape. `torch.export`
handles those, but hard-codes the device, the dtype and the training mode, and decomposes BatchNorm and
dropout. So the forward pass runs on real tensors. A block that stays whole is one node, and the code between
blocks is recorded call by call. The graph holds no state: its first argument is the layer, which holds it.
"""

import math
import operator
import traceback
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import fx, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dsbatch.errors import is_out_of_memory, one_line
from dsbatch.models.calling import call, tensors_of
from dsbatch.models.tracing.symbols import Symbol, derived, plain, symbol

_READS = (
    "__array__ __bool__ __contains__ __float__ __index__ __int__ allclose equal is_nonzero item numpy tolist"
)
_LITERALS = (bool, int, float, str, type(None), type(...), torch.dtype, torch.memory_format, torch.layout)
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))
# What a tensor's values depend on.
_CONSTANT, _BUFFERS, _DATA = range(3)


@dataclass
class Obstacle(BaseException):  # A model's own `except Exception` must not swallow it.
    module: nn.Module
    cause: str
    line: str
    fix: str = "whole"
    """How to treat the module on a retry: keep it `whole`, `open` it, or `none` if neither would help."""


@dataclass
class Parts:
    """The modules and tensors that graphs use, under the names that a layer gives them."""

    by_name: dict[str, Any] = field(default_factory=dict)
    _names: dict[int, str] = field(default_factory=dict)

    def name(self, part: Any) -> str:
        name = self._names.setdefault(id(part), f"part_{len(self._names)}")
        self.by_name[name] = part
        return name


def record(
    model: nn.Module, inputs: Any, opened: Collection[nn.Module], parts: Parts, *, is_strict: bool
) -> fx.Graph:
    """With `is_strict`, a branch on tensor values is refused even inside a block that stays whole."""
    recorder = _Recorder(model, opened, parts, is_strict, tensors_of(inputs)[0].device)
    for number, tensor in enumerate(tensors_of(inputs)):
        recorder.bind(tensor, recorder.graph.placeholder(f"input_{number}"), _DATA)
    recorder.size(tensors_of(inputs)[0], 0).node.meta["is_batch"] = True
    try:
        with recorder.listening():
            output = call(model, inputs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        frames = reversed(list(traceback.walk_tb(error.__traceback__)))
        module = model if recorder.failed_in is None else recorder.failed_in
        raise Obstacle(module, f"it fails ({one_line(error)})", _line(module, frames)) from error
    return recorder.finish(output)


class _Recorder(TorchFunctionMode):
    def __init__(
        self,
        model: nn.Module,
        opened: Collection[nn.Module],
        parts: Parts,
        is_strict: bool,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.graph = fx.Graph()
        self._layer = self.graph.placeholder("layer")
        self._opened, self._parts, self._is_strict = opened, parts, is_strict
        self._modules, self._stack = set(model.modules()), [model]
        self._dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        self._device = device
        self._type_name = torch.empty(0, dtype=self._dtype, device=device).type()
        self._nodes: dict[int, fx.Node] = {}
        self._values: dict[fx.Node, torch.Tensor] = {}
        self.failed_in: nn.Module | None = None
        self._block: nn.Module | None = None
        """The module that is now running as a single node, if any."""
        self._made_inside: dict[int, tuple[torch.Tensor, nn.Module]] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        stock_call, stock_apply = nn.Module.__call__, vars(torch.autograd.Function)["apply"]

        def apply(kind: type, *arguments: Any, **keywords: Any) -> Any:
            return self._as_one(stock_apply.__get__(None, kind), kind, arguments, keywords)

        setattr(self.graph, "is_recording", True)  # noqa: B010
        with (
            patch.object(nn.Module, "__call__", lambda module, *a, **k: self._call(stock_call, module, a, k)),
            patch.object(torch.autograd.Function, "apply", classmethod(apply)),
            # Libraries then skip their fast paths that depend on tensor values, as they do for torch.export.
            patch.object(torch.compiler, "is_compiling", lambda: True),
            torch.enable_grad(),
            self,
        ):
            try:
                yield
            finally:
                setattr(self.graph, "is_recording", False)  # noqa: B010

    def finish(self, output: Any) -> fx.Graph:
        self.graph.output(self._argument(output))
        for node, tensor in self._values.items():
            node.meta.update(dtype=tensor.dtype, bytes=tensor.nbytes, dims=tensor.dim())
            node.meta.update(learns=tensor.requires_grad, storage=_storage(tensor))
            node.meta["is_on_device"] = tensor.device == self._device
        return self.graph

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        if name in _READS.split():
            self._check_read(name, tensors_of(args))
        if self._block is not None:
            result = func(*args, **kwargs)
            self._made_inside |= {id(tensor): (tensor, self._block) for tensor in tensors_of(result)}
            return result
        if name in ("shape", "size", "numel"):
            sizes = [self.size(args[0], dim) for dim in range(args[0].dim())]
            dim = next(chain(args[1:], kwargs.values()), None)
            return math.prod(sizes) if name == "numel" else torch.Size(sizes) if dim is None else sizes[dim]
        if name == "__set__" or any(map(torch.is_autocast_enabled, ("cpu", "cuda"))):
            raise self._obstacle("it assigns to a tensor's attribute, or turns autocast on")
        return self._as_one(func, func, args, kwargs)

    def size(self, tensor: torch.Tensor, dim: int) -> Any:
        if id(tensor) not in self._nodes:
            return tensor.size(dim)
        node = self.graph.call_method("size", (self._nodes[id(tensor)], dim))
        node.meta["is_size"] = True
        return symbol(tensor.size(dim), node)

    def bind(self, value: Any, node: fx.Node, origin: int) -> Any:
        """Record that `node` produces `value`. Non-negative integers in a block's result become symbols."""
        if isinstance(value, torch.Tensor):
            self._nodes[id(value)], self._values[node] = node, value
            node.meta.update(origin=origin, is_custom=isinstance(value.grad_fn, BackwardCFunction))
        elif type(value) is int and value >= 0:
            node.meta["is_size"] = True
            return symbol(value, node)
        elif isinstance(value, tuple | list | Mapping):
            keys = value.keys() if isinstance(value, Mapping) else range(len(value))
            items = [
                self.bind(value[k], self.graph.call_function(operator.getitem, (node, k)), origin)
                for k in keys
            ]
            return tuple(items) if type(value) is tuple else items if type(value) is list else value
        return value

    def _call(self, stock: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
        if module not in self._modules:
            return stock(module, *args, **kwargs)
        # An object such as a cache can carry tensors in and out unseen.
        takes_values = all(map(_is_value, tree_leaves((args, kwargs))))
        self._stack.append(module)
        try:
            if self._block is not None or module in self._opened or not takes_values:
                before = dict(module._buffers)
                result = stock(module, *args, **kwargs)
                if self._block is None and any(
                    module._buffers.get(key) is not old for key, old in before.items()
                ):
                    raise Obstacle(module, "it replaces a buffer", _first_line(module))
                return result
            return self._as_one(partial(stock, module), module, args, kwargs)
        except Exception:
            self.failed_in = module if self.failed_in is None else self.failed_in
            raise
        finally:
            self._stack.pop()

    def _as_one(self, run: Callable[..., Any], what: Any, args: Any, kwargs: Any) -> Any:
        if self._block is not None:
            return run(*args, **kwargs)
        self._block = self._stack[-1]
        try:
            arguments, keywords = self._argument(tuple(args)), self._argument(dict(kwargs))
            given = tensors_of(
                [[*each] if isinstance(each, tuple) else each for each in (*args, *kwargs.values())]
            )
            versions = [tensor._version for tensor in given]
            result = run(*args, **kwargs)
            written = {
                _storage(t) for t, version in zip(given, versions, strict=True) if t._version != version
            }
            is_module = isinstance(what, nn.Module)
            has_effect = bool(written) or is_module or getattr(what, "__name__", "") == "register_hook"
            if not has_effect and not tensors_of([*result] if isinstance(result, tuple) else result):
                return result
            function = _module_caller(self._parts.name(what)) if is_module else run
            arguments = (self._layer, *arguments) if is_module else arguments
            node = self.graph.call_function(_step(function, torch.is_grad_enabled()), arguments, keywords)
            node.meta.update(function=what, written=written, has_effect=has_effect)
            node.meta.update(module=self._stack[-1], line=_line(self._stack[-1]))
            if is_module:
                node.meta["part"] = self._parts.name(what)
            origins = [each.meta.get("origin", _CONSTANT) for each in node.all_input_nodes]
            is_random = "rand" in getattr(what, "__name__", "")
            return self.bind(
                result, node, _DATA if is_module or is_random else max(origins, default=_CONSTANT)
            )
        finally:
            self._block = None

    def _argument(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._node_of(value)
        if isinstance(value, Symbol):
            return value.node if value.node.graph is self.graph else plain(value)
        if isinstance(value, torch.device) and value.type == self._device.type:
            return derived(self.graph, getattr, self._layer, "device")
        if value is self._dtype:
            return derived(self.graph, getattr, self._layer, "dtype")
        if type(value) is str and value == self._type_name:
            return derived(self.graph, getattr, self._layer, "type_name")
        if type(value) is float and abs(value) == torch.finfo(self._dtype).max:
            largest = derived(self.graph, getattr, self._layer, "largest")
            return derived(self.graph, operator.mul, largest, math.copysign(1, value))
        if isinstance(value, slice):
            return slice(*self._argument((value.start, value.stop, value.step)))
        if isinstance(value, Mapping):
            return {key: self._argument(item) for key, item in value.items()}
        if isinstance(value, tuple) and hasattr(value, "_make"):
            maker = derived(self.graph, _step(lambda: type(value)._make, True))
            node = self.graph.call_method("__call__", (maker, self._argument(tuple(value))))
            maker.meta["function"] = type(value)
            return node
        if isinstance(value, tuple | list):
            return (list if isinstance(value, list) else tuple)(map(self._argument, value))
        if type(value) in _LITERALS:
            return value
        node = derived(self.graph, _step(lambda: value, True))
        node.meta["function"] = type(value)
        return node

    def _node_of(self, tensor: torch.Tensor) -> fx.Node:
        if node := self._nodes.get(id(tensor)):
            if isinstance(tensor.grad_fn, BackwardCFunction) and not node.meta["is_custom"]:
                raise self._obstacle("it uses an autograd Function that was bound before the trace")
            return node
        is_state = isinstance(tensor, nn.Parameter) or any(
            tensor is buffer for module in self._modules for buffer in module._buffers.values()
        )
        if not is_state and id(tensor) in self._made_inside:
            maker = self._made_inside[id(tensor)][1]
            raise Obstacle(
                maker, "it passes a tensor to other code without returning it", _line(self._stack[-1]), "open"
            )
        if not is_state and tensor.requires_grad:
            raise self._obstacle("it uses a tensor that was computed outside PyTorch's own calls")
        if not is_state and tensor.is_cpu and self._device.type == "cuda":
            # As a part, it would move to the GPU with its layer. The model's own code leaves it on the host.
            node = derived(self.graph, _step(lambda: tensor, True))
            node.meta.update(function=torch.Tensor, origin=_BUFFERS)
            return node
        node = derived(self.graph, getattr, self._layer, self._parts.name(tensor))
        node.meta.update(part=self._parts.name(tensor), storage=_storage(tensor))
        node.meta["origin"] = _DATA if isinstance(tensor, nn.Parameter) else _BUFFERS
        return node

    def _check_read(self, name: str, tensors: list[torch.Tensor]) -> None:
        module = self._stack[-1]
        is_stock = type(module).__module__.startswith("torch.nn.")
        if self._block is None:
            origins = [
                self._nodes[id(t)].meta["origin"] if id(t) in self._nodes else _BUFFERS for t in tensors
            ]
            if max(origins) > (_BUFFERS if is_stock else _CONSTANT):
                raise self._obstacle(
                    "its control flow depends on a tensor's values", "whole" if is_stock else "none"
                )
        elif name == "__bool__" and self._is_strict and not is_stock:
            is_computed = id(tensors[0]) in self._nodes or id(tensors[0]) in self._made_inside
            if is_computed and not any(getattr(each, "keep_whole", False) for each in self._stack):
                raise self._obstacle("its control flow depends on a tensor's values", "none")

    def _obstacle(self, cause: str, fix: str = "whole") -> Obstacle:
        return Obstacle(self._stack[-1], cause, _line(self._stack[-1]), fix)


def _step(function: Callable[..., Any], has_grad: bool) -> Callable[..., Any]:
    """Wrap `function`, because fx would look up a torch function by a name that it may not have."""

    def step(*arguments: Any, **keywords: Any) -> Any:
        if has_grad:
            return function(*arguments, **keywords)
        with torch.no_grad():
            return function(*arguments, **keywords)

    return step


def _module_caller(name: str) -> Callable[..., Any]:
    return lambda layer, /, *arguments, **keywords: getattr(layer, name)(*arguments, **keywords)


def _is_value(leaf: Any) -> bool:
    return isinstance(leaf, (torch.Tensor, torch.Size, torch.device, *_LITERALS))


def _storage(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata) if tensor.layout is torch.strided else id(tensor)


def _line(module: nn.Module, frames: Iterable[tuple[FrameType, int]] | None = None) -> str:
    """The innermost line of the model's own code on the stack, as `file:line`."""
    for frame, number in frames or traceback.walk_stack(None):
        if frame.f_code is record.__code__:
            break
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            return f"{frame.f_code.co_filename}:{number}"
    return _first_line(module)


def _first_line(module: nn.Module) -> str:
    code = getattr(type(module).forward, "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else "an unknown line"

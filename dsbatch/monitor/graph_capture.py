"""Capturing a module's forward and backward pass as CUDA graphs, and checking a replay against eager mode."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import cuda, nn
from torch.autograd.function import once_differentiable

from dsbatch.data.randomness import state_checksums
from dsbatch.monitor.snapshot import Snapshot

_Pass = Callable[..., Any]
"""A function of the input and the parameters."""
_LEAST_SPEED_UP = 1.03
"""A graph keeps its memory for itself, which a smaller gain would not be worth."""
_TIMINGS = 2


class UnsuitableError(Exception):
    """The pass cannot be replayed, or gains nothing by it."""


class CapturedPass:
    """The graphs of one micro-batch. They hold its activations, so they serve no other until its backward."""

    def __init__(self, module: nn.Module, value: torch.Tensor, *, is_timed: bool) -> None:
        """It leaves the module's buffers and gradients, and the random state, as they were.

        Raises if the pass cannot be captured, if a replay differs, or with `is_timed` if that is no faster.
        """
        named = _trained_parameters(module)
        self._parameters, self.is_busy, unhooked = list(named.values()), False, _Unhooked(module)

        def eager(given: torch.Tensor, *parameters: torch.Tensor) -> Any:
            # The copy lets the first layer work in place.
            return torch.func.functional_call(
                unhooked, dict(zip(named, parameters, strict=True)), (given.clone(),)
            )

        # The parameters' own gradient accumulators have DeepSpeed's hooks, and belong to another stream.
        aliases = [_leaf(each) for each in self._parameters]
        captured, other = (_leaf(value, each) for each in (value.detach().clone(), _altered(value.detach())))
        snapshot, stream = Snapshot(module, value.device), cuda.current_stream()
        snapshot.take()
        try:
            _check_capturable(module, eager, [captured, *aliases])
            with _capturing_this_thread_only():
                self._replay: Any = cuda.make_graphed_callables(
                    eager, (captured, *aliases), num_warmup_iters=2, allow_unused_input=True
                )
            _compare(module, snapshot, eager, self._replay, [other, *aliases])
            if is_timed:
                _check_faster(eager, self._replay, [other, *aliases])
        finally:
            cuda.set_stream(stream)  # A capture that fails leaves its own stream current.
            snapshot.restore()

    def __call__(self, value: torch.Tensor) -> Any:
        self.is_busy = True
        return self._replay(*_CopyingGradients.apply(self, value, *self._parameters))


def eager_in_replay_order(module: nn.Module, value: Any) -> Any:
    """The module's eager pass, whose parameters get their gradients in the same order as after a replay."""
    named = _trained_parameters(module)
    aliases = _GradientsTogether.apply(*named.values()) if named else ()
    return torch.func.functional_call(_Unhooked(module), dict(zip(named, aliases, strict=True)), (value,))


def _trained_parameters(module: nn.Module) -> dict[str, nn.Parameter]:
    """By their names in `_Unhooked`."""
    return {f"inner.{name}": each for name, each in module.named_parameters() if each.requires_grad}


class _GradientsTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *parameters: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(each.detach() for each in parameters)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        return gradients


class _Unhooked(nn.Module):
    """Calls a module's own forward, without the hooks that DeepSpeed puts on it."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, value: torch.Tensor) -> Any:
        return type(self.inner).forward(self.inner, value)


class _CopyingGradients(torch.autograd.Function):
    """Autograd would adopt a graph's own buffer as `.grad`, and the next replay would overwrite that."""

    @staticmethod
    def forward(ctx: Any, owner: CapturedPass, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        ctx.owner, aliases = owner, tuple(each.detach() for each in values)
        ctx.set_materialize_grads(False)
        if not values[0].requires_grad:
            ctx.mark_non_differentiable(aliases[0])
        return aliases

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        ctx.owner.is_busy = False
        present = [each for each in gradients if each is not None]
        copies = iter(torch._foreach_mul(present, 1) if present else ())
        return None, *(None if each is None else next(copies) for each in gradients)


def _leaf(like: torch.Tensor, data: torch.Tensor | None = None) -> torch.Tensor:
    return (like if data is None else data).detach().requires_grad_(like.requires_grad)


def _altered(value: torch.Tensor) -> torch.Tensor:
    """Another valid input, which shows whether a replay reads its input."""
    return value.roll(1, 0 if len(value) > 1 else -1)


def _run(function: _Pass, arguments: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The output, and the gradients from an output gradient that differs from element to element."""
    output = function(*arguments)
    if not (isinstance(output, torch.Tensor) and output.requires_grad):
        raise UnsuitableError("the stage's output is not one differentiable tensor")
    ramp = torch.linspace(-1, 2, output.numel(), device=output.device).view(output.shape) / len(output)
    leaves = [each for each in arguments if each.requires_grad]
    gradients = torch.autograd.grad(output, leaves, ramp.to(output.dtype), allow_unused=True)
    return output.detach(), [each for each in gradients if each is not None]


def _check_capturable(module: nn.Module, eager: _Pass, arguments: Sequence[torch.Tensor]) -> None:
    """Find what would break a capture beforehand, or be left out of it without an error."""
    buffers, draws = list(module.buffers()), state_checksums()
    if any(each.is_sparse for each in _run(eager, arguments)[1]):
        raise UnsuitableError("the model has sparse gradients")
    if state_checksums() != draws:
        raise UnsuitableError("the model draws random numbers on the host")
    if list(map(id, module.buffers())) != list(map(id, buffers)):
        raise UnsuitableError("the model replaces a buffer, where a graph can only update one in place")
    with _refusing_synchronization():
        _run(eager, arguments)


def _capturing_this_thread_only() -> AbstractContextManager[object]:
    """By default a capture fails if any thread pins memory meanwhile, as a loader's does.

    `make_graphed_callables` takes the mode only in the newest PyTorch, so it is given to `graph` instead.
    """
    graph = cuda.graph

    def thread_local_graph(*args: Any, **kwargs: Any) -> Any:
        kwargs["capture_error_mode"] = "thread_local"
        return graph(*args, **kwargs)

    return patch.object(cuda, "graph", thread_local_graph)


@contextmanager
def _refusing_synchronization() -> Iterator[None]:
    usual = cuda.get_sync_debug_mode()
    cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        cuda.set_sync_debug_mode(usual)


def _compare(
    module: nn.Module, snapshot: Snapshot, eager: _Pass, replay: _Pass, arguments: Sequence[torch.Tensor]
) -> None:
    def results(function: _Pass) -> dict[str, list[torch.Tensor]]:
        snapshot.restore()
        output, gradients = _run(function, arguments)
        return {
            "output": [output],
            "gradients": gradients,
            "buffers": [each.clone() for each in module.buffers()],
        }

    expected, found = results(eager), results(replay)
    # Kernels with atomic additions round differently each time.
    tolerance = torch.finfo(expected["output"][0].dtype).eps ** 0.5
    for name, tensors in expected.items():
        differences = [_finite(a) - _finite(b) for a, b in zip(tensors, found[name], strict=True)]
        if not _norm(differences) <= tolerance * _norm(tensors):
            raise UnsuitableError(f"a replay differs from the eager pass in its {name}")


def _finite(tensor: torch.Tensor) -> torch.Tensor:
    """Infinite values, as in an attention mask or an fp16 overflow, count as zero."""
    return tensor.float().nan_to_num(0, 0, 0)


def _norm(tensors: Sequence[torch.Tensor]) -> float:
    norms = [_finite(each).norm() for each in tensors]
    return float(torch.stack(norms).norm()) if norms else 0.0


def _check_faster(eager: _Pass, replay: _Pass, arguments: Sequence[torch.Tensor]) -> None:
    def seconds(function: _Pass) -> float:
        cuda.synchronize()
        started_at = time.perf_counter()
        _run(function, arguments)
        cuda.synchronize()
        return time.perf_counter() - started_at

    pairs = [(seconds(eager), seconds(replay)) for _ in range(_TIMINGS)]
    without, with_graphs = map(min, zip(*pairs, strict=True))
    if without < _LEAST_SPEED_UP * with_graphs:
        raise UnsuitableError(
            f"a replay takes {1000 * with_graphs:.1f} ms, and the eager pass {1000 * without:.1f} ms"
        )

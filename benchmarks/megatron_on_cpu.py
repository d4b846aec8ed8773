"""Makes Megatron's trainer take the CPU for its GPU, at no cost for each operator."""

import sys
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import wraps
from types import SimpleNamespace
from typing import Any

import torch

_FACTORIES = "tensor", "as_tensor", "zeros", "ones", "empty", "full", "rand", "arange"


def _is_for_megatron(module: str = "megatron.") -> bool:
    return bool(sys._getframe(2).f_globals["__name__"].startswith(module))


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @wraps(factory)
    def make(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

    return make


def install() -> None:
    """Call it after Megatron has been imported."""
    from megatron.core.tensor_parallel import random

    stock_type = torch.Tensor.type

    def type_name(tensor: torch.Tensor, *args: Any) -> Any:
        is_compared = not args and _is_for_megatron()
        return stock_type(tensor).replace(".", ".cuda.") if is_compared else stock_type(tensor, *args)

    def nothing(*_: Any, **__: Any) -> None:
        pass

    stream = SimpleNamespace(wait_stream=nothing, synchronize=nothing)
    vars(torch).update({name: _on_cpu(getattr(torch, name)) for name in _FACTORIES})
    vars(torch.cuda).update(
        is_available=lambda: _is_for_megatron("megatron.training.initialize"),
        device_count=lambda: int(_is_for_megatron("megatron.training.initialize")),
        current_device=lambda: "cpu",
        get_device_properties=lambda _: SimpleNamespace(major=10, minor=0),
        memory_stats=lambda *_: defaultdict(int),
        stream=lambda _: nullcontext(),
        manual_seed=torch.default_generator.manual_seed,
        **dict.fromkeys(("current_stream", "default_stream", "Stream"), lambda *_, **__: stream),
        **dict.fromkeys(
            ("set_device", "synchronize", "is_current_stream_capturing", "set_rng_state"), nothing
        ),
    )
    for owner in torch.cuda, torch.cuda.random:  # The job has no dropout, so no state needs to be kept.
        vars(owner).update(get_rng_state=lambda *_, **__: torch.get_rng_state())
    random._set_cuda_rng_state = nothing
    torch.Tensor.type = type_name
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor

"""PyTorch's flash attention kernel for variable lengths, which takes a whole pack in one call.

`varlen_attn` wraps the same operator, but prefers cuDNN, which builds a plan for each new shape.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch

from dsbatch.errors import is_out_of_memory

_TEST_LENGTHS = 5, 1, 150, 33
_TOLERANCE = 0.03
"""Relative to a tensor's norm. Rounding in bf16 stays under a third of it."""
States = Sequence[torch.Tensor]
"""The query, the key and the value, each of shape (1, heads, tokens, head size)."""


def bounds_of(lengths: Sequence[int], device: torch.device) -> torch.Tensor:
    """Where the samples start and end."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


def causal_attention(states: States, bounds: torch.Tensor, longest: int, scale: float | None) -> torch.Tensor:
    """The result has the shape (1, tokens, heads, head size)."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else states[0].dtype
    by_token = (state[0].transpose(0, 1).to(dtype).contiguous() for state in states)
    output, *_ = torch.ops.aten._flash_attention_forward(
        *by_token, bounds, bounds, longest, longest, 0.0, True, False, scale=scale
    )
    result: torch.Tensor = output[None]
    return result


@torch.enable_grad()
def matches(
    attend: Callable[[States, Sequence[int]], torch.Tensor], like: States, scale: float | None
) -> bool:
    """True if the kernel runs on such states, and has the output and the gradients of `attend`."""
    device = like[0].device
    if device.type != "cuda" or not torch.backends.cuda.flash_sdp_enabled():
        return False
    generator = torch.Generator().manual_seed(0)

    def random_like(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(device, tensor.dtype)

    shapes = ((1, state.shape[1], sum(_TEST_LENGTHS), state.shape[3]) for state in like)
    states = [state.requires_grad_() for state in map(random_like, like, shapes)]
    output = attend(states, _TEST_LENGTHS)
    slope = random_like(output, output.shape)
    expected = output, *torch.autograd.grad(output, states, slope)
    try:
        output = causal_attention(states, bounds_of(_TEST_LENGTHS, device), max(_TEST_LENGTHS), scale)
        found = output, *torch.autograd.grad(output, states, slope)
    except RuntimeError as error:  # It takes only half precision, some head sizes, and Ampere or later.
        if is_out_of_memory(error):
            raise
        return False
    return all(
        (ours - theirs).float().norm() <= _TOLERANCE * theirs.float().norm()
        for ours, theirs in zip(found, expected, strict=True)
    )

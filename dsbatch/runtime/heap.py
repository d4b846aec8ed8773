"""Keeping freed memory out of a CPU rank's resident size.

glibc keeps what is freed. After a shrink the heap is large and full of holes, a step touches many of
them, and the peak stays tens of MiB above that of a fresh process at the same micro-batch.
"""

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import nn

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def trim() -> None:
    if _malloc_trim:
        _malloc_trim(0)


@contextmanager
def trimming(
    model: nn.Module, held_bytes: Callable[[], int], budget: int, working_bytes: int
) -> Iterator[None]:
    """Trim between layers, but only near the budget: trimmed pages are slow to get back.

    `working_bytes` is what a step adds to the resting size.
    """
    reserve = 0.3 * working_bytes + 0.01 * budget  # For the next layer, and the policy's margin.
    trim()
    trimmed_bytes = held_bytes()

    def check(*_: object) -> None:
        nonlocal trimmed_bytes
        held = held_bytes()
        trimmed_bytes = min(trimmed_bytes, held)
        if held > max(budget - reserve, trimmed_bytes + reserve / 4):
            trim()
            trimmed_bytes = held_bytes()

    leaves = (module for module in model.modules() if next(module.children(), None) is None)
    hooks = [module.register_forward_hook(check) for module in leaves]
    hooks += [p.register_post_accumulate_grad_hook(check) for p in model.parameters() if p.requires_grad]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()

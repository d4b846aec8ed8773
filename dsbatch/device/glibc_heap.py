"""Keeping freed memory out of a CPU rank's resident size.

glibc keeps what is freed. After a shrink the heap is large and full of holes, a step touches many of
them, and the peak stays tens of MiB above that of a fresh process at the same micro-batch. The heap can
also grow at one size: an aligned allocation asks for some extra bytes, and so may not fit the hole that an
equal tensor left.
"""

import ctypes
import resource
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dsbatch.units import MIB

_LARGEST_PLUG, _SMALLEST_PLUG = 16 * MIB, MIB // 16
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SAFE_HEADROOM = 8
"""As a multiple of a step's working memory. Holes have been seen to add six times that in one step."""


class _HeapInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = (
        "arena",
        "ordblks",
        "smblks",
        "hblks",
        "hblkhd",
        "usmblks",
        "fsmblks",
        "uordblks",
        "fordblks",
        "keepcost",
    )
    _fields_ = tuple((name, ctypes.c_size_t) for name in _names)


_libc = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_libc, "mallinfo2")
if _IS_GLIBC:
    _libc.mallinfo2.restype = _HeapInfo
    _libc.malloc.restype = _libc.sbrk.restype = ctypes.c_void_p
    _libc.malloc.argtypes = _libc.sbrk.argtypes = (ctypes.c_size_t,)
    _libc.free.argtypes = (ctypes.c_void_p,)
_plugs: list[int] = []


def compact(most_bytes: int) -> None:
    """Trim the heap and plug its holes, so that the next steps have the peak of a fresh process."""
    _unplug()
    trim()
    _plug(most_bytes)


def keeping_within(
    model: nn.Module,
    held_bytes: Callable[[], int],
    budget: int,
    peak: int,
    resting: int,
    *,
    shapes_vary: bool = False,
    is_guess: bool = False,
    was_trimmed: bool = False,
    on_trim: Callable[[], None] = lambda: None,
) -> AbstractContextManager[None]:
    """A context that trims the heap during a step, if its expected `peak` is near the budget or is exceeded.

    `resting` is the rank's resident size between steps, in bytes. If shapes vary, each step leaves new holes.
    If the peak `is_guess`, the heap is watched at any headroom, as no model predicts its holes. If the
    last step `was_trimmed`, that may be all that kept the peak low, so it takes more headroom to stop.
    """
    working_bytes, headroom = peak - resting, budget - peak
    is_far = headroom >= working_bytes or (headroom >= working_bytes / 16 and can_plug() and not shapes_vary)
    if not is_far or is_guess or (was_trimmed and headroom < working_bytes / 2 + 0.01 * budget):
        reserve = 0.3 * working_bytes + 0.01 * budget  # For the next layer, and the policy's headroom.
        return _trimming(model, held_bytes, budget, reserve, on_trim, is_eager=True)
    if headroom >= _SAFE_HEADROOM * working_bytes:
        return nullcontext()
    # A step that keeps to its expected peak is never trimmed.
    return _trimming(model, held_bytes, budget, min(working_bytes, 0.75 * headroom), on_trim, is_eager=False)


def keep_freed_memory() -> None:
    """From now on, only `trim` gives the heap's top back to the kernel.

    Otherwise a step pays page faults for all that it needs beyond the step before it, and so a trial of
    larger micro-batches against smaller ones would be unfair.
    """
    if _IS_GLIBC:
        _libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
        _libc.mallopt(_M_MMAP_THRESHOLD, 32 * MIB)  # The call above stops glibc from raising it to this.


def allocated_bytes() -> int:
    """In the heap and in mappings of their own. It is 0 without glibc."""
    if not _IS_GLIBC:
        return 0
    info = _libc.mallinfo2()
    return int(info.uordblks + info.hblkhd)


def trim() -> None:
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)


def can_plug() -> bool:
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return _IS_GLIBC and all(limit == resource.RLIM_INFINITY for limit in limits)


def _unplug() -> None:
    while _plugs:
        _libc.free(_plugs.pop())


def _plug(most_bytes: int) -> None:
    """Take the trimmed holes out of use, so that later allocations are as dense as in a fresh process.

    A plug is an allocation that is never touched. It costs address space, up to `most_bytes`, and no memory.
    """
    if not can_plug():
        return
    top, size = _libc.sbrk(0) - _libc.mallinfo2().keepcost, _LARGEST_PLUG
    while size >= _SMALLEST_PLUG and most_bytes > 0:
        address = _libc.malloc(size)
        if address and address < top:
            _plugs.append(address)
            most_bytes -= size
        else:
            _libc.free(address)
            size //= 2


@contextmanager
def _trimming(
    model: nn.Module,
    held_bytes: Callable[[], int],
    budget: int,
    reserve: float,
    on_trim: Callable[[], None],
    *,
    is_eager: bool,
) -> Iterator[None]:
    """Trim between layers, but only within `reserve` bytes of the budget: trimmed pages are slow to get back.

    If it `is_eager`, also trim before the step and before the optimizer's update.
    """
    trimmed_bytes = 0

    def trim_now(*_: object) -> None:
        nonlocal trimmed_bytes
        trim()
        trimmed_bytes = held_bytes()
        on_trim()

    def check(*_: object) -> None:
        nonlocal trimmed_bytes
        held = held_bytes()
        trimmed_bytes = min(trimmed_bytes, held)
        if held > max(budget - reserve, trimmed_bytes + reserve / 4):
            trim_now()

    if is_eager:
        trim_now()
    leaves = (module for module in model.modules() if next(module.children(), None) is None)
    hooks = [module.register_forward_hook(check) for module in leaves]
    hooks += [p.register_post_accumulate_grad_hook(check) for p in model.parameters() if p.requires_grad]
    # No hook runs while the optimizer holds its workspace, so trim before it.
    hooks.append(register_optimizer_step_pre_hook(trim_now if is_eager else check))
    try:
        yield
        check()  # The update comes after the last layer's check.
    finally:
        for hook in hooks:
            hook.remove()

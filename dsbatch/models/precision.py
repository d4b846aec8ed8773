"""Full fp32 arithmetic, for comparing two ways of computing the same thing."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import backends
from torch.overrides import TorchFunctionMode


def use_exact_fp32() -> None:
    """Turn off TF32 and cuDNN's kernel benchmarking for the rest of the process.

    TF32 keeps 10 bits of each input. Two kernels then round differently, and BatchNorm over a few samples
    magnifies that to a tenth of the update. Call this after the model is built, as its code may turn TF32 on.
    """
    without_tf32().pop_all()
    backends.cudnn.benchmark = False
    backends.cudnn.deterministic = True


def without_tf32() -> ExitStack:
    """Turn off TF32, which cuDNN's convolutions use by default, until the result is closed."""
    undo = ExitStack()
    # From PyTorch 2.9 there is a second set of settings, and reading the first raises where they disagree.
    _turn_off(undo, backends)
    try:
        if (usual := torch.get_float32_matmul_precision()) != "highest":
            torch.set_float32_matmul_precision("highest")
            undo.callback(torch.set_float32_matmul_precision, usual)
    except RuntimeError:
        _turn_off(undo, backends.cuda.matmul)
    _turn_off(undo, backends.cudnn)
    try:
        if backends.cudnn.allow_tf32:
            backends.cudnn.allow_tf32 = False
            undo.callback(setattr, backends.cudnn, "allow_tf32", True)
    except RuntimeError:
        _turn_off(undo, getattr(backends.cudnn, "conv", None))
        _turn_off(undo, getattr(backends.cudnn, "rnn", None))
    return undo


def _turn_off(undo: ExitStack, settings: Any) -> None:
    if getattr(settings, "fp32_precision", None) == "tf32":
        settings.fp32_precision = "ieee"
        undo.callback(setattr, settings, "fp32_precision", "tf32")


class AutocastWatch(TorchFunctionMode):
    """Notices whether the code inside it turns on CUDA's autocast."""

    has_seen_autocast = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_autocast |= torch.is_autocast_enabled("cuda")
        return func(*args, **kwargs or {})

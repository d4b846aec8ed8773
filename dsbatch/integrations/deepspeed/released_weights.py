"""Finding code that computes with a weight which ZeRO 3 has released, and which is therefore empty.

In later steps such code sees the weights that ZeRO 3 happens to keep, which a probe or a speed-up changes.
"""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from dsbatch.monitor.user_state import is_users

CAUSE = "your code reads weights that ZeRO 3 has released. Read them inside deepspeed.zero.GatheredParameters"


class ReleasedWeightWatch(TorchFunctionMode):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._is_due = engine.zero_optimization_stage() == 3
        self.has_seen_a_read = False

    @contextmanager
    def in_first_step(self) -> Iterator[None]:
        """For each step's passes. In the first, ZeRO 3 has no trace, and releases each weight after use."""
        if not self._is_due:
            yield
            return
        with self:
            yield
        self._is_due = False

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not torch.compiler.is_compiling():
            statuses = (getattr(argument, "ds_status", None) for argument in tree_leaves(args))
            self.has_seen_a_read |= ZeroParamStatus.NOT_AVAILABLE in statuses and is_users(_calling_module())
        return result


def _calling_module() -> str | None:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return next((name for name in names if name.partition(".")[0] != "torch"), None)

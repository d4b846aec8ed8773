"""Finding code that computes with a weight which ZeRO 3 has released, and which is therefore empty.

In later steps such code sees the weights that ZeRO 3 happens to keep, which a probe or a speed-up changes.
"""

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dsbatch.monitor.user_state import is_users

_TAKES_ONLY_A_TYPE = re.compile(r"to|type_as|new_\w+")


class ReleasedWeightWatch(TorchFunctionMode):
    def __init__(self, engine: Any) -> None:
        super().__init__()
        self._is_due = engine.zero_optimization_stage() == 3
        self._derived = WeakIdKeyDictionary()
        """Empty tensors that come from a released weight, such as its `data`."""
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
        if not isinstance(result, torch.Tensor) or torch.compiler.is_compiling():
            return result
        if any(map(self._is_released, tree_leaves(args))) and is_users(_calling_module()):
            if not result.numel():
                self._derived[result] = True
            elif not _TAKES_ONLY_A_TYPE.fullmatch(function.__name__):
                self.has_seen_a_read = True
        return result

    def _is_released(self, value: Any) -> bool:
        if not isinstance(value, torch.Tensor):
            return False
        return getattr(value, "ds_status", None) is ZeroParamStatus.NOT_AVAILABLE or value in self._derived


def _calling_module() -> str | None:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe(2)))
    return next((name for name in names if name.partition(".")[0] != "torch"), None)

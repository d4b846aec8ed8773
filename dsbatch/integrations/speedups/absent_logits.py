"""A stand-in for the logits that the chunked loss never forms, which finds out if any code needs them."""

import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dsbatch.integrations.speedups.findings import CannotChunk

Tail = tuple[tuple[Callable[..., Any], tuple[Any, ...]], ...]
"""What a model does to each logit before its loss, such as softcapping: functions, and their numbers."""
_ELEMENTWISE = {"mul", "div", "tanh", "float", "contiguous"}
_WITHOUT_VALUES = {"__get__", "size", "dim", "numel", "__len__", "__hash__", "is_floating_point"}
_alive: "weakref.WeakValueDictionary[int, AbsentLogits]" = weakref.WeakValueDictionary()


class AbsentLogits(torch.Tensor):
    """It has the shape of the logits, and records elementwise functions. Any other use raises."""

    tail: Tail = ()

    @staticmethod
    def like(hidden: torch.Tensor, shape: Sequence[int]) -> "AbsentLogits":
        return AbsentLogits._of(hidden.new_full((), math.nan).expand(*shape), ())

    @staticmethod
    def check_none_is_kept() -> None:
        """Code that keeps the logits may read them after the update, when the step cannot be replayed."""
        if _alive:
            raise CannotChunk("your code keeps the logits")

    @staticmethod
    def _of(values: torch.Tensor, tail: Tail) -> "AbsentLogits":
        logits = values.as_subclass(AbsentLogits)
        logits.tail = tail
        _alive[id(logits)] = logits
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        logits, *rest = args or [None]
        name = function.__name__
        if (
            isinstance(logits, AbsentLogits)
            and not kwargs
            and all(type(each) in (int, float) for each in rest)
        ):
            with torch._C.DisableTorchFunctionSubclass():
                if name == "detach":  # ZeRO 3's hooks do this to a module's outputs.
                    return cls._of(logits.detach(), logits.tail)
                if name in _ELEMENTWISE:
                    return cls._of(logits.detach(), (*logits.tail, (function, tuple(rest))))
                if name in _WITHOUT_VALUES and not isinstance(result := function(*args), torch.Tensor):
                    return result
        raise CannotChunk("the job reads the logits")

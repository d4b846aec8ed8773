"""The loss of a whole batch, from a model that gets the batch in parts.

Each of PyTorch's loss functions returns its value over all parts so far. The model's own code then combines
those as it always does, so the last part's loss is the batch's, unless it has any other term.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from dsbatch.integrations.transformers.evaluation.call_rows import CannotSplit

_OVER_CLASSES = functional.cross_entropy, functional.nll_loss
_LOSSES = {
    *_OVER_CLASSES,
    *(functional.mse_loss, functional.l1_loss, functional.smooth_l1_loss, functional.huber_loss),
    *(functional.binary_cross_entropy, functional.binary_cross_entropy_with_logits),
    *(functional.kl_div, functional.ctc_loss),
}


class WholeLosses(TorchFunctionMode):
    """Enter it for each part's call."""

    def __init__(self, arguments: Iterable[torch.Tensor]) -> None:
        """The batch's `arguments` without rows, such as `num_items_in_batch`, are the same in all parts."""
        super().__init__()
        self._whole = WeakIdKeyDictionary({tensor: True for tensor in arguments if not tensor.dim()})
        self._sums: list[tuple[Any, Any]] = []
        """By call of a loss function in a part: its sum so far, and what a mean divides that by."""
        self._calls = 0
        self._parts = 0

    def is_whole(self, tensor: torch.Tensor) -> bool:
        """True if its value does not depend on how the batch was split."""
        return tensor in self._whole or isinstance(tensor, nn.Parameter)

    def end_part(self) -> None:
        if self._calls != len(self._sums):
            raise CannotSplit("the model's loss has other terms for some samples than for others")
        self._calls = 0
        self._parts += 1

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not isinstance(result, torch.Tensor):
            return result
        if function in _LOSSES and not result.dim():
            count = None if kwargs["reduction"] == "sum" else _count_of(function, args, kwargs)
            result = self._with_earlier_parts(result, count)
            self._whole[result] = True
        elif all(
            self.is_whole(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)
        ):
            self._whole[result] = True
        else:
            self._whole.pop(result, None)  # The function may work in place.
        return result

    def _with_earlier_parts(self, value: torch.Tensor, count: torch.Tensor | None) -> torch.Tensor:
        """`count` is None for a sum."""
        if not self._parts:
            self._sums.append((0, 0))
        self._calls += 1
        if self._calls > len(self._sums):
            return value
        total, counted = self._sums[self._calls - 1]
        if count is None:
            total = total + value.double()
            counted = 1
        else:
            total = total + torch.where(count > 0, value.double() * count, 0)  # A mean of nothing is NaN.
            counted = counted + count
        self._sums[self._calls - 1] = total, counted
        whole: torch.Tensor = total / counted
        return whole.to(value.dtype)


def _count_of(function: Callable[..., Any], args: Any, kwargs: Any) -> torch.Tensor:
    """What a mean divides by, up to a factor that is the same in all parts."""
    scores: torch.Tensor = args[0]
    targets: torch.Tensor = args[1]
    if function not in _OVER_CLASSES or targets.is_floating_point():
        return scores.new_full((), scores.numel(), dtype=torch.float64)
    counted = targets[targets != kwargs["ignore_index"]]
    weights = torch.ones_like(counted) if kwargs["weight"] is None else kwargs["weight"][counted]
    return weights.sum(dtype=torch.float64)

"""BatchNorm over groups of a fixed number of samples, which gives the same result at any micro-batch."""

from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dsbatch.overrides import override


class NormGroups:
    """The setting that a model's BatchNorm modules share, and what they have met."""

    def __init__(self, size: int) -> None:
        self.size = size
        """With 1, the modules run as they were written."""
        self.micro_batches: Collection[int] | None = None
        """The step's sample counts, if known. Only an input with that many rows is taken for the batch."""
        self.is_missed = False
        """True once a module has taken its statistics from an input that it could not group."""

    def forwards_for(self, model: nn.Module) -> dict[nn.Module, Callable[..., Any]]:
        """For each BatchNorm module, the `forward` that runs it in groups."""
        return {
            module: _GroupedForward(module, getattr(module.forward, "whole", module.forward), self)
            for module in model.modules()
            if isinstance(module, _BatchNorm)
        }


def install(forwards: Mapping[nn.Module, Callable[..., Any]], undo: ExitStack) -> None:
    for module, forward in forwards.items():
        override(undo, module, forward=forward)


def group_batch_norm(model: nn.Module, size: int | None) -> None:
    if size:
        install(NormGroups(size).forwards_for(model), ExitStack())


class _GroupedForward:
    def __init__(self, module: _BatchNorm, whole: Callable[..., Any], groups: NormGroups) -> None:
        self.whole = whole
        self._module = module
        self._groups = groups
        self._is_stock = getattr(whole, "__func__", None) is _BatchNorm.forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module, groups = self._module, self._groups
        if not module.training and (module.track_running_stats or not torch.is_grad_enabled()):
            return self.whole(*args, **kwargs)
        is_one_tensor = len(args) == 1 and not kwargs and isinstance(args[0], torch.Tensor)
        is_batch = is_one_tensor and (groups.micro_batches is None or len(args[0]) in groups.micro_batches)
        if not is_batch or groups.size == 1:
            groups.is_missed = True
            return self.whole(*args, **kwargs)
        [batch] = args
        if len(batch) <= groups.size:
            return self.whole(batch)
        if (
            self._is_stock
            and module.training
            and module.momentum is not None
            and len(batch) % groups.size == 0
        ):
            return _in_equal_groups(module, batch, groups.size)
        return torch.cat([self._one_group(group) for group in batch.split(groups.size)])

    def _one_group(self, group: torch.Tensor) -> Any:
        """A group of one sample uses the running statistics, as in evaluation."""
        was_training = self._module.training
        self._module.training = was_training and len(group) > 1
        try:
            return self.whole(group)
        finally:
            self._module.training = was_training


def _in_equal_groups(module: Any, batch: torch.Tensor, size: int) -> torch.Tensor:
    """One call of the kernel for each group. Folding the groups into channels costs more, in copies."""
    mean, variance = (module.running_mean, module.running_var) if module.track_running_stats else (None, None)
    if module.track_running_stats:
        module.num_batches_tracked.add_(len(batch) // size)
    tensors = module.weight, module.bias, mean, variance
    settings = True, module.momentum, module.eps, torch.backends.cudnn.enabled
    return torch.cat([torch.batch_norm(group, *tensors, *settings) for group in batch.split(size)])

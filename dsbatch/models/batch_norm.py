"""BatchNorm and dropout, whose results depend on the size of a micro-batch."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.dropout import _DropoutNd


def has_batch_norm(modules: Iterable[nn.Module]) -> bool:
    return any(isinstance(module, _BatchNorm) for module in modules)


def trains_batch_norm(model: nn.Module) -> bool:
    """False also if a model in training mode holds all its BatchNorm modules on their running statistics."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
    return any(norm.training or not norm.track_running_stats or not model.training for norm in norms)


def match_statistics(model: nn.Module, dtype: torch.dtype) -> None:
    """Cast the running statistics to `dtype`.

    DeepSpeed casts weights to half precision but not buffers, and BatchNorm refuses the mix.
    """
    for module in model.modules():
        if isinstance(module, _NormBase):
            for buffer in filter(torch.is_floating_point, module.buffers()):
                buffer.data = buffer.data.to(dtype)


def resize_notes(modules: Iterable[nn.Module], group: int | bool | None) -> list[str]:
    """What a resize changes about a model with these modules."""
    modules = list(modules)
    notes = []
    if has_batch_norm(modules) and not group:
        notes.append(
            "BatchNorm takes its statistics over a micro-batch, so another size changes the gradients. "
            'A number for "batch_norm_group" keeps them the same.'
        )
    if any(isinstance(module, _DropoutNd) and module.p > 0 for module in modules):
        notes.append("Dropout draws different masks after a resize.")
    return notes


@contextmanager
def lone_samples_on_running_statistics(model: nn.Module) -> Iterator[None]:
    """Have BatchNorm treat a micro-batch of one as it does in evaluation.

    A short last batch can leave a rank with one sample, or with a placeholder sample. BatchNorm would fail
    on it, or else add it to the running statistics just before the evaluation on the test set.
    """
    paused: list[nn.Module] = []

    def pause(module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        if module.training and len(arguments[0]) == 1:
            paused.append(module.eval())

    def resume(*_: object) -> None:
        while paused:
            paused.pop().train()

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, _BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(pause))
                hooks.enter_context(module.register_forward_hook(resume, always_call=True))
        yield

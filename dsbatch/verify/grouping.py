"""Whether a step's result depends on how its samples are grouped into micro-batches, and what causes that."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map, tree_map_only

from dsbatch.data.masked_targets import IGNORED, is_masked
from dsbatch.models.calling import call, tensors_of

_TOLERANCE = 1e-3
"""For the loss, which is computed in fp32 at any precision."""
PADDING_MATTERS = (
    'Check that the model and the loss ignore the padding that "collate" adds, and that "loss_weight" counts '
    "the terms of the loss's mean."
)


def joined(parts: Sequence[Any]) -> Any:
    """Micro-batches as one batch. What has no batch dimension, such as an auxiliary loss, is averaged."""

    def join(*leaves: Any) -> Any:
        if not isinstance(leaves[0], torch.Tensor):
            return leaves[0]
        return torch.cat(leaves) if leaves[0].dim() else torch.stack(leaves).float().mean()

    return tree_map(join, *parts)


def cause_in_loss(
    loss: Callable[[Any, Any], torch.Tensor], outputs: list[Any], targets: list[Any], factors: list[float]
) -> str | None:
    """Compare the loss of all outputs at once with the sum of the micro-batches' losses times `factors`."""
    outputs = tree_map_only(torch.Tensor, _as_leaf, outputs)
    leaves = [each for each in tensors_of(outputs) if each.requires_grad]
    parts = [loss(output, target) for output, target in zip(outputs, targets, strict=True)]
    accumulated = torch.stack(
        [part * factor for part, factor in zip(parts, factors, strict=True) if factor]
    ).sum()
    whole = loss(joined(outputs), joined(targets))
    found = [
        [each.detach(), *torch.autograd.grad(each, leaves, materialize_grads=True)]
        for each in (accumulated, whole)
    ]
    if not _differs(found[0][:1], found[1][:1], _TOLERANCE) and not _differs(
        found[0][1:], found[1][1:], _TOLERANCE
    ):
        return None
    if not _differs([torch.stack(parts).sum().detach()], [whole.detach()], _TOLERANCE):
        return (
            "The loss is a sum over the batch, and is weighted as a mean. Make it a mean, or set the "
            'monitor\'s "loss_kind" to "sum".'
        )
    if any(map(is_masked, tensors_of(targets))):
        return (
            f"The loss leaves out the targets that are {IGNORED}, but the micro-batches are not weighted by "
            'the number of terms in its mean. Set "loss_weight" to a function that counts those.'
        )
    return (
        "The loss is not a plain mean over the samples. If it masks or weights its terms, set "
        '"loss_weight" to a function that gives a batch\'s total weight. If it compares samples with each '
        "other, as in-batch negatives do, keep the micro-batch fixed."
    )


def mixing_module(model: nn.Module, inputs: Sequence[Any], tolerance: float) -> tuple[str, nn.Module] | None:
    """The first module whose output for the first micro-batch changes when the second is added to it."""
    alone, together = (_outputs(model, each) for each in (inputs[0], joined(inputs[:2])))
    for (name, module, first), (_, other, both) in zip(alone, together, strict=False):
        is_by_sample = first.dim() > 0 and first.shape[1:] == both.shape[1:] and len(both) == 2 * len(first)
        if module is other and is_by_sample and _differs([first], [both[: len(first)]], tolerance):
            return name, module
    return None


def cause_in_model(found: tuple[str, nn.Module] | None) -> str:
    if not found:
        return (
            "The model's gradients depend on the other samples of a micro-batch. Keep the micro-batch fixed."
        )
    name, module = found
    part = f"The {type(module).__name__} module {name}" if name else "The model's own forward"
    return f"{part} mixes the samples of a micro-batch. Keep the micro-batch fixed."


def _outputs(model: nn.Module, inputs: Any) -> list[tuple[str, nn.Module, torch.Tensor]]:
    found: list[tuple[str, nn.Module, torch.Tensor]] = []
    names = {module: name for name, module in model.named_modules()}

    def keep(module: nn.Module, _: Any, output: Any) -> None:
        found.extend((names[module], module, each.to("cpu", copy=True)) for each in tensors_of(output)[:1])

    hooks = [module.register_forward_hook(keep) for module in names]
    try:
        with torch.no_grad():
            call(model, inputs)
    finally:
        for hook in hooks:
            hook.remove()
    return found


def _as_leaf(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().float().requires_grad_() if tensor.is_floating_point() else tensor


def relative_error(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> float:
    error = sum(float((a.float() - b.float()).norm()) ** 2 for a, b in zip(found, expected, strict=True))
    return float((error / max(sum(float(each.float().norm()) ** 2 for each in expected), 1e-30)) ** 0.5)


def _differs(found: Sequence[torch.Tensor], expected: Sequence[torch.Tensor], tolerance: float) -> bool:
    return relative_error(found, expected) > tolerance

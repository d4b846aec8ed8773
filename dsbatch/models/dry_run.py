"""Two forward passes before training, which record each layer's input and check the model on its data."""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map, tree_map_only

from dsbatch.errors import DsbatchError
from dsbatch.models.calling import batch_of, failure_on, tensors_of, undisturbed
from dsbatch.models.lazy_model import LazyModel
from dsbatch.models.trial import moved, run_trial


@dataclass(frozen=True)
class DryRun:
    values: dict[int, list[Any]]
    """At batch sizes 2 and 3: each layer's input, then the output. They are on the host, or meta tensors."""
    needs_two_samples: bool
    """Whether some BatchNorm would see one value per channel in a micro-batch of one."""
    sample_bytes: int
    """The total bytes of all leaf modules' outputs for one sample."""

    @property
    def output(self) -> Any:
        """The model's output for two samples."""
        return tree_map_only(torch.Tensor, _solid, self.values[2][-1])

    @property
    def has_images(self) -> bool:
        return any(tensor.dim() == 4 for tensor in tensors_of(self.values[2][0]))

    def sample_bytes_at(self, layer_index: int) -> int:
        """The bytes that one more sample adds to the input of that layer."""
        return _bytes(self.values[3][layer_index]) - _bytes(self.values[2][layer_index])

    def input_of(self, layer: int, micro_batch: int) -> Any:
        """An input like the one that the layer gets in training. Axes that grow with the batch are tiled."""

        def widen(small: Any, large: Any) -> Any:
            if not isinstance(small, torch.Tensor):
                return small
            tensor = _solid(small)
            for axis, (low, high) in enumerate(zip(small.shape, large.shape, strict=True)):
                if low != high:
                    tensor = tensor.index_select(
                        axis, torch.arange(low + (high - low) * (micro_batch - 2)) % low
                    )
            return tensor

        return tree_map(widen, self.values[2][layer], self.values[3][layer])


def make_dry_run(lazy_model: LazyModel, example: Any) -> DryRun:
    """Run the two forward passes. The weights and the running statistics do not change."""
    device = lazy_model.trial_device
    chain = lazy_model.chain()
    try:
        return run_trial(chain, device, lambda: _dry_run(chain, moved(example, device)))
    except Exception as error:
        raise DsbatchError(failure_on(lazy_model.name, example, error)) from error


def _dry_run(chain: nn.Sequential, example: Any) -> DryRun:
    per_channel: list[int] = []
    outputs: list[int] = []

    def note(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        per_channel.append(arguments[0].numel() // arguments[0].shape[1])

    values: dict[int, list[Any]] = {}
    with ExitStack() as hooks, torch.no_grad(), undisturbed(chain):
        for module in chain.modules():
            if isinstance(module, _BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(note))
            if next(module.children(), None) is None:
                hook = module.register_forward_hook(lambda _, __, output: outputs.append(_bytes(output)))
                hooks.enter_context(hook)
        for size in (2, 3):
            value = batch_of(example, size)
            values[size] = [_kept(value)]
            for layer in chain:
                value = layer(value)
                values[size].append(_kept(value))
    return DryRun(values, 2 in per_channel, sum(outputs) // 5)


def _kept(value: Any) -> Any:
    """A copy that takes no GPU memory, and that a later layer cannot change in place."""

    def copy(tensor: torch.Tensor) -> torch.Tensor:
        return tensor if tensor.is_meta else tensor.to("cpu", copy=True)

    return tree_map_only(torch.Tensor, copy, value)


def _solid(tensor: torch.Tensor) -> torch.Tensor:
    return torch.randn(tensor.shape) if tensor.is_meta else tensor


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(value))

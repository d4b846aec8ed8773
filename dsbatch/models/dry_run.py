"""Two forward passes before training, which record each layer's input and check the model on its data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_map, tree_map_only

from dsbatch.errors import DsbatchError, one_line
from dsbatch.models.calling import batch_of, shape_text, tensors_of, undisturbed
from dsbatch.models.layers import Layer
from dsbatch.models.lazy_model import LazyModel


@dataclass(frozen=True)
class DryRun:
    values: dict[int, list[Any]]
    """At batch sizes 2 and 3: each layer's input, then the output. A built-in model's are meta tensors."""
    needs_two_samples: bool
    """Whether some BatchNorm would see one value per channel in a micro-batch of one."""
    sample_bytes: int
    """The total bytes of all leaf modules' outputs for one sample."""

    @property
    def output(self) -> Any:
        """The model's output for two samples."""
        return tree_map_only(torch.Tensor, _solid, self.values[2][-1])

    @property
    def input_bytes(self) -> int:
        return self.sample_bytes_at(0)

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
    per_channel: list[int] = []
    outputs: list[int] = []
    device = torch.device("meta" if lazy_model.is_builtin else "cpu")
    chain = nn.Sequential(*(Layer(plan, plan.parts, device=device) for plan in lazy_model.layers))

    def note(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        per_channel.append(arguments[0].numel() // arguments[0].shape[1])

    hooks = [each.register_forward_pre_hook(note) for each in chain.modules() if isinstance(each, _BatchNorm)]
    leaves = (module for module in chain.modules() if next(module.children(), None) is None)
    hooks += [leaf.register_forward_hook(lambda _, __, out: outputs.append(_bytes(out))) for leaf in leaves]
    values = {
        size: [tree_map_only(torch.Tensor, lambda t: t.to(device), batch_of(example, size))]
        for size in (2, 3)
    }
    try:
        with torch.no_grad(), undisturbed(chain):
            for found in values.values():
                for layer in chain:
                    found.append(layer(tree_map_only(torch.Tensor, torch.clone, found[-1])))
    except Exception as error:
        raise DsbatchError(
            f"{lazy_model.name} fails on samples of shape {shape_text(example)} ({one_line(error)}). "
            "Change the samples' size, or the model."
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
    return DryRun(values, 2 in per_channel, sum(outputs) // 5)


def _solid(tensor: torch.Tensor) -> torch.Tensor:
    return torch.randn(tensor.shape) if tensor.is_meta else tensor


def _bytes(value: Any) -> int:
    return sum(tensor.nbytes for tensor in tensors_of(value))

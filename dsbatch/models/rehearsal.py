"""One forward pass before training: it finds a model that does not suit its data, and each layer's input."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._pytree import tree_leaves, tree_map_only

from dsbatch.errors import DsbatchError, one_line
from dsbatch.models.layers import Blueprint


@dataclass(frozen=True)
class Rehearsal:
    inputs: list[Any]
    """What each layer receives for one sample; for a built-in model, shapes without values."""
    output: Any
    """The model's output; for a built-in model, zeros of its shape."""
    needs_two_samples: bool
    """Whether some BatchNorm would see one value per channel in a micro-batch of one."""
    sample_bytes: int
    """All that the model's modules put out for one sample."""

    @property
    def input_bytes(self) -> int:
        return _bytes(self.inputs[0])

    @property
    def has_images(self) -> bool:
        return any(isinstance(leaf, torch.Tensor) and leaf.dim() == 4 for leaf in tree_leaves(self.inputs))

    def input_of(self, layer: int, micro_batch: int) -> Any:
        """A stand-in for what the layer receives in training: one sample over and over."""

        def widen(tensor: torch.Tensor) -> torch.Tensor:
            sample = torch.randn(tensor.shape) if tensor.is_meta else tensor
            return sample.expand(micro_batch, *tensor.shape[1:])

        return tree_map_only(torch.Tensor, widen, self.inputs[layer])


def rehearse(blueprint: Blueprint, example: Any) -> Rehearsal:
    """Pass `example`, a batch of one, through the layers. Weights and statistics stay as they are."""
    values_per_channel: list[int] = []
    outputs: list[int] = []

    def note(_: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        values_per_channel.append(arguments[0].numel() // arguments[0].shape[1])

    modes = {module: module.training for module in blueprint.modules()}
    hooks = [module.register_forward_pre_hook(note) for module in modes if isinstance(module, _BatchNorm)]
    leaves = (module for module in modes if next(module.children(), None) is None)
    hooks += [leaf.register_forward_hook(lambda _, __, out: outputs.append(_bytes(out))) for leaf in leaves]
    value = tree_map_only(torch.Tensor, lambda t: t.to("meta"), example) if blueprint.is_builtin else example
    inputs = []
    try:
        with torch.no_grad():
            for parts in blueprint.layers:
                inputs.append(copy.deepcopy(value))
                for _, part in parts:
                    value = part.eval()(value)
    except Exception as error:
        shape = tree_map_only(torch.Tensor, lambda tensor: " × ".join(map(str, tensor.shape[1:])), example)
        raise DsbatchError(
            f"Layer {len(inputs) - 1} of {blueprint.name} fails on samples of shape {shape} "
            f'({one_line(error)}). Change "image_size", the dataset or the model.'
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
        for module, training in modes.items():
            module.training = training
    output = torch.zeros_like(value, device="cpu") if blueprint.is_builtin else value
    return Rehearsal(inputs, output, 1 in values_per_channel, sum(outputs))


def _bytes(value: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor))

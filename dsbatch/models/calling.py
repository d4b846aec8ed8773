"""How a batch is passed to a model, and which part of the model's result is its output."""

import inspect
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from dsbatch.errors import one_line
from dsbatch.tensors import is_writable


def call(model: nn.Module, inputs: Any) -> Any:
    """Call the model, and return its result's `logits` if it has them, or else the result.

    A tuple or a dict is unpacked into arguments if the signature of `forward` accepts that.
    """
    arguments, keywords = (inputs,), {}
    if isinstance(inputs, Mapping) and _takes(model, **inputs):
        arguments, keywords = (), dict(inputs)  # type: ignore[assignment]
    elif isinstance(inputs, tuple | list) and _takes(model, *inputs):
        arguments = tuple(inputs)
    output = model(*arguments, **keywords)
    return output if isinstance(output, torch.Tensor) else getattr(output, "logits", output)


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def batch_of(example: Any, size: int) -> Any:
    """A batch of `size` samples, made by repeating the example's."""
    return tree_map_only(torch.Tensor, lambda t: t.detach()[torch.arange(size) % len(t)], example)


def failure_on(name: str, example: Any, error: Exception) -> str:
    """The message for a model that fails in a forward pass."""
    shape = " and ".join(" × ".join(map(str, tensor.shape[1:])) or "1" for tensor in tensors_of(example))
    fix = device_advice(error) or "Change the samples' size, or the model."
    return f"{name} fails on samples of shape {shape} ({one_line(error)}). {fix}"


def device_advice(error: Exception) -> str | None:
    """What to do if the error is about a tensor on the wrong device."""
    if len(set(re.findall(r"cuda:\d+", str(error)))) > 1:
        return 'Each rank has a GPU of its own, so write "cuda" with no number.'
    if not re.search(r"same device|weight type \(torch\.|cuda:\d+ device type", str(error)):
        return None
    return "Register that tensor as a buffer, or move it to the input's device where it is used."


def forked_rng(devices: Iterable[torch.device]) -> AbstractContextManager[None]:
    """A context that restores torch's random state on exit, on the host and on any GPUs among `devices`."""
    return torch.random.fork_rng(devices={device for device in devices if device.type == "cuda"})


@contextmanager
def undisturbed(model: nn.Module) -> Iterator[None]:
    """A context that restores the model's training modes, its buffers and the random state on exit."""
    modes = {module: module.training for module in model.modules()}
    buffers = {module: dict(module._buffers.items()) for module in modes}
    values = [(buffer, buffer.clone()) for buffer in model.buffers() if is_writable(buffer)]
    try:
        with forked_rng(parameter.device for parameter in model.parameters()):
            yield
    finally:
        for module, training in modes.items():
            module.training = training
            for name, buffer in buffers[module].items():  # A TorchScript module's have no `update`.
                module._buffers[name] = buffer
        for buffer, value in values:
            buffer.data.copy_(value)


def _takes(model: nn.Module, /, *arguments: Any, **keywords: Any) -> bool:
    try:
        inspect.signature(model.forward).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True

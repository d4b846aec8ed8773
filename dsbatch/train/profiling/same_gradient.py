"""Checking that the options which `train` would add by itself give a job's layers their plain gradients."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from dsbatch.integrations.deepspeed.accelerator import current_device, world
from dsbatch.job_files.settings import CHANNELS_LAST, DEFERRED_GRADIENTS, Settings
from dsbatch.models.calling import forked_rng, tensors_of
from dsbatch.models.deferred_gradients import DeferredGradients
from dsbatch.models.dropout import WithoutDropout, zero_rates
from dsbatch.train.setup import PreparedJob

_SAMPLES = 4
_TOLERANCE = {"cpu": 0.01, "cuda": 0.05}
"""Of a layer's whole gradient. A ReLU magnifies rounding, and convolutions on a GPU round to TF32."""


def proven_options(prepared: PreparedJob, options: list[str]) -> list[str]:
    """Call it on all ranks. Each checks some of the layers, on copies, in fp32 and without dropout."""
    ranks, device = world(), current_device()
    proven = list(options)
    with forked_rng([device]):
        for index in range(ranks.rank, len(prepared.lazy_model.layers), ranks.size):
            proven = _proven_in_layer(prepared, index, proven) if proven else []
    everyone = ranks.gather_objects(proven)
    return [option for option in options if all(option in by_rank for by_rank in everyone)]


def _proven_in_layer(prepared: PreparedJob, index: int, options: list[str]) -> list[str]:
    value = prepared.dry_run.input_of(index, _SAMPLES)
    # A built-in model's inputs are random already. The others repeat two samples, which BatchNorm would see.
    value = tree_map_only(torch.Tensor, _with_noise, value)

    def results(option: str | None) -> list[torch.Tensor] | None:
        try:
            return _results(prepared, index, value, option)
        except Exception:  # The profile reports a fault of the model itself.
            return None

    plain = results(None)
    return [option for option in options if plain is not None and _are_close(plain, results(option))]


def _results(prepared: PreparedJob, index: int, value: Any, option: str | None) -> list[torch.Tensor]:
    """The layer's outputs, then the gradients of its inputs and parameters."""
    device = current_device()
    layer = prepared.lazy_model.build(index, as_copy=True).to(device).train()
    zero_rates(layer)
    layer.configure(replace(Settings(), channels_last=option == CHANNELS_LAST))
    deferred = DeferredGradients(lambda: 0)  # At no accumulation, every layer is small enough to be deferred.
    deferred.install(layer.modules() if option == DEFERRED_GRADIENTS else ())
    leaves = tree_map_only(torch.Tensor, _as_leaf(device, learns=index > 0), value)
    torch.manual_seed(index)
    with WithoutDropout():
        outputs = tensors_of(layer(tree_map_only(torch.Tensor, torch.clone, leaves)))
    if learning := [output for output in outputs if output.requires_grad]:
        torch.autograd.backward(learning, list(map(_ramp_like, learning)))
    deferred.compute()
    return [_joined(outputs), _gradients_of(tensors_of(leaves)), _gradients_of(list(layer.parameters()))]


def _with_noise(tensor: torch.Tensor) -> torch.Tensor:
    return tensor * (1 + torch.rand_like(tensor) / 4) if tensor.is_floating_point() else tensor


def _as_leaf(device: torch.device, *, learns: bool) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.detach().to(device).requires_grad_(learns and tensor.is_floating_point())


def _ramp_like(output: torch.Tensor) -> torch.Tensor:
    return torch.arange(output.numel(), device=output.device).cos().view(output.shape).to(output.dtype)


def _gradients_of(leaves: list[torch.Tensor] | list[nn.Parameter]) -> torch.Tensor:
    return _joined([leaf.grad for leaf in leaves if leaf.grad is not None])


def _joined(tensors: list[torch.Tensor]) -> torch.Tensor:
    flat = [tensor.detach().to_dense().flatten().float().cpu() for tensor in tensors]
    return torch.cat([torch.zeros(1), *flat]).nan_to_num(0, 0, 0)


def _are_close(plain: list[torch.Tensor], other: list[torch.Tensor] | None) -> bool:
    tolerance = _TOLERANCE[current_device().type]
    return other is not None and all(
        expected.shape == found.shape and (found - expected).norm() <= tolerance * expected.norm()
        for expected, found in zip(plain, other, strict=True)
    )

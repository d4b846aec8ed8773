"""Models whose result for a sample depends on the batch around it. transformers is not imported."""

import json
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dsbatch.data.collating import sequence_of

ARCHITECTURES_FILE = Path(__file__).with_name("batch_dependent_architectures.json")
"""Written by scripts/compare_architectures.py."""


def model_obstacle(model: nn.Module) -> str | None:
    """Why no other grouping of the samples gives the same gradient, as a clause."""
    for module in model.modules():
        config = vars(module).get("config")
        if getattr(config, "output_router_logits", False) and getattr(config, "router_aux_loss_coef", 1):
            return "the router's auxiliary loss balances the experts over a micro-batch"
        if vars(module).get("neftune_noise_alpha"):
            return "NEFTune's noise depends on the length that a batch is padded to"
        if any(
            "Velora" in type(variant).__name__ for variant in vars(module).get("lora_variant", {}).values()
        ):
            return "VeLoRA's backward uses a mean over a micro-batch"
        if any(map(_is_listed, type(module).__mro__)):
            return f"the gradient of {type(module).__name__} depends on a batch's padding or other samples"
    return None


class RopeLimit:
    """The length from which a model's rotary embedding is scaled by the longest row of the batch."""

    def __init__(self, model: nn.Module) -> None:
        self._kind, self._length = min(_scaled_ropes(model), key=lambda rope: rope[1], default=("", 0))

    def obstacle(self, batch: Any) -> str | None:
        if not self._kind:
            return None
        positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
        sequence = sequence_of(batch)
        if isinstance(positions, torch.Tensor) and positions.numel():
            longest = int(positions.max()) + 1
        else:
            longest = 0 if sequence is None else sequence.shape[-1]
        if longest < self._length:
            return None
        return f'from {self._length} tokens on, rope of type "{self._kind}" depends on a batch\'s longest row'


def has_packed_rows(batch: Any) -> bool:
    """True if a row holds several documents, which flash attention keeps apart only in a batch of one row."""
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, torch.Tensor) or positions.dim() < 2:
        return False
    if positions.dim() == 3:  # Of a multimodal rope's axes, only the first rises throughout a document.
        positions = positions[0]
    restarts = positions[..., 1:] < positions[..., :-1]
    restarts |= (positions[..., 1:] == 0) & (positions[..., :-1] == 0)  # A document of one token.
    mask = batch.get("attention_mask")
    if isinstance(mask, torch.Tensor) and mask.shape == positions.shape:
        restarts &= (mask[:, 1:] != 0) & (mask[:, :-1] != 0)
    return bool(restarts.any())


def _scaled_ropes(model: nn.Module) -> Iterator[tuple[str, int]]:
    for module in model.modules():
        config = vars(module).get("config")
        settings = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None)
        if not isinstance(settings, Mapping):
            continue
        for own in [settings, *(each for each in settings.values() if isinstance(each, Mapping))]:
            kind, longest = (
                str(own.get("rope_type", own.get("type"))),
                getattr(config, "max_position_embeddings", 0),
            )
            if kind in ("longrope", "su"):
                name = "original_max_position_embeddings"
                yield (
                    kind,
                    min(filter(None, [own.get(name), getattr(config, name, None), longest]), default=0),
                )
            elif "dynamic" in kind:
                yield kind, longest


def _is_listed(kind: type) -> bool:
    return kind.__module__.startswith("transformers.") and kind.__name__ in _listed_architectures()


@cache
def _listed_architectures() -> frozenset[str]:
    return frozenset(json.loads(ARCHITECTURES_FILE.read_text())["differ"])

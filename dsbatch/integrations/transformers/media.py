"""The images and the audio in a batch: how much they add to each sample, and which row each image is in."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

PIXELS = "pixel_values"
_PIXELS_PER_PATCH = 3 * 16 * 16
_FRAMES = "input_features"


def image_token_of(model: nn.Module) -> int | None:
    """The token that stands for a part of an image in a vision-language model's text."""
    token = getattr(getattr(model, "config", None), "image_token_id", None)
    return token if isinstance(token, int) else None


def image_tokens_by_row(inputs: Any, image_token: int | None) -> np.ndarray | None:
    """None if the batch does not tell which rows have images."""
    tokens = inputs.get("input_ids") if isinstance(inputs, Mapping) else None
    if image_token is None or not isinstance(tokens, torch.Tensor) or tokens.dim() != 2:
        return None
    if inputs.get(PIXELS) is None:
        return np.zeros(len(tokens), int)
    return np.array((tokens == image_token).sum(dim=1).tolist())


def media_sizes(inputs: Any, samples: int, image_token: int | None) -> np.ndarray:
    """Each sample's patches of 16 × 16 pixels and frames of audio. Each counts as one more token."""
    sizes = np.zeros(samples)
    for key, value in inputs.items() if isinstance(inputs, Mapping) else ():
        if not isinstance(value, torch.Tensor) or value.dim() < 2:
            continue
        if key == _FRAMES:
            sizes += len(value) * max(value.shape[1:]) / samples
        elif key.startswith(PIXELS):
            shares = image_tokens_by_row(inputs, image_token) if key == PIXELS else None
            if shares is None or len(shares) % samples or not shares.any():
                shares = np.ones(samples)
            # A preference pair has a row in each half of the batch.
            sizes += value.numel() / _PIXELS_PER_PATCH * shares.reshape(-1, samples).sum(0) / shares.sum()
    rounded: np.ndarray = np.ceil(sizes).astype(int)
    return rounded

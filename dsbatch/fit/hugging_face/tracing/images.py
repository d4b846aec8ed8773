"""The images in a traced batch, for the models that cut an image of any size into patches."""

import math
from typing import Any

import torch
from torch import Tensor

from dsbatch.fit.hugging_face.workload import Workload

TOWER = "visual"
_MODEL_TYPES = "qwen2_vl", "qwen2_5_vl"


def has_traced_images(workload: Workload, config: Any) -> bool:
    return bool(workload.max_pixels) and config.model_type in _MODEL_TYPES


def with_images(batch: dict[str, Tensor], workload: Workload, config: Any) -> dict[str, Tensor]:
    """Each sample has as many images of the largest size as it has room for."""
    assert workload.max_pixels
    vision = config.vision_config
    merged = vision.spatial_merge_size
    tokens = batch["input_ids"].clone()
    samples, length = tokens.shape
    side = max(1, math.isqrt(min(length, workload.max_pixels // (vision.patch_size * merged) ** 2)))
    images = length // side**2
    tokens[:, : images * side**2] = config.image_token_id
    values_per_patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    device = tokens.device
    return batch | {
        "input_ids": tokens,
        "position_ids": torch.arange(length, device=device).expand(3, samples, -1),
        "pixel_values": torch.empty(samples * images * (side * merged) ** 2, values_per_patch, device=device),
        "image_grid_thw": torch.tensor(
            [[1, side * merged, side * merged]] * (samples * images), device=device
        ),
    }

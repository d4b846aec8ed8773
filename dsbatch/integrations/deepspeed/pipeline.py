"""DeepSpeed's `PipelineModule` with explicit cuts."""

from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from torch.utils._pytree import tree_map_only


class CutPipeline(PipelineModule):  # type: ignore[misc]
    """Overrides the partitioning, because `PipelineModule` has no argument for explicit cuts."""

    def __init__(self, layers: Sequence[Any], cuts: Sequence[int], **options: Any) -> None:
        self._bounds = [0, *cuts, len(layers)]
        super().__init__(layers=layers, num_stages=len(cuts) + 1, **options)

    def forward(self, value: Any) -> Any:
        # DeepSpeed sends a tensor in its memory order, and the next stage reads it as contiguous.
        return tree_map_only(torch.Tensor, torch.Tensor.contiguous, super().forward(value))

    def _partition_layers(self, method: str = "") -> None:
        self.parts = self._bounds
        self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])

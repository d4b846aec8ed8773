"""DeepSpeed's `PipelineModule` with explicit cuts."""

from collections.abc import Sequence
from typing import Any

import torch
from deepspeed.pipe import PipelineModule
from torch.utils._pytree import tree_map_only

from dsbatch.models.layers import Layer


class CutPipeline(PipelineModule):  # type: ignore[misc]
    """Overrides the partitioning, because `PipelineModule` has no argument for explicit cuts."""

    tied_comms: dict[str, Any]

    def __init__(self, layers: Sequence[Any], cuts: Sequence[int], **options: Any) -> None:
        self._bounds = [0, *cuts, len(layers)]
        super().__init__(layers=layers, num_stages=len(cuts) + 1, **options)
        self.all_layers: Sequence[Layer] = ()
        """For a pipeline whose cuts can move: every stage's layers. Those of other stages hold no data."""
        self._known_ties = {self._tied_stages(): self.tied_comms}

    def tied_with(self, index: int) -> tuple[int, ...]:
        """The layers that a stage must hold to run this one: itself, and those with the same parameters."""
        group: tuple[int, ...] = self._layer_specs[index].module_args
        return group

    def recut(self, cuts: Sequence[int]) -> None:
        """Build this stage again from its specs. Call it on all ranks. It moves no data."""
        for name in self.fwd_map:
            delattr(self, name)
        self.forward_funcs: list[Any] = []
        self.fwd_map: dict[str, int] = {}
        self.tied_modules.clear()
        self._bounds = [0, *cuts, self._bounds[-1]]
        self._partition_layers()
        self._build()
        # Indexing the ties makes process groups, which are never freed.
        if (stages := self._tied_stages()) not in self._known_ties:
            self._known_ties[stages] = self._index_tied_modules()
        self.tied_comms = self._known_ties[stages]
        for key, tie in self.tied_comms.items():
            tie["module"] = self.tied_modules[key]
            for parameter in tie["module"].parameters():
                parameter.ds_pipe_replicated = self.global_rank != tie["ranks"][0]

    def forward(self, value: Any) -> Any:
        # DeepSpeed sends a tensor in its memory order, and the next stage reads it as contiguous.
        return tree_map_only(torch.Tensor, torch.Tensor.contiguous, super().forward(value))

    def _partition_layers(self, method: str = "") -> None:
        self.parts = self._bounds
        self._set_bounds(start=self.parts[self.stage_id], stop=self.parts[self.stage_id + 1])

    def _tied_stages(self) -> frozenset[tuple[str, int]]:
        specs = enumerate(self._layer_specs)
        return frozenset((spec.key, self.stage_owner(index)) for index, spec in specs if hasattr(spec, "key"))


def cuts_of(engine: Any) -> list[int]:
    """The cuts that the engine has now. A plain engine has none."""
    return (
        [int(cut) for cut in engine.module.parts[1:-1]] if isinstance(engine.module, PipelineModule) else []
    )

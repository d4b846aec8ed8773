"""Cutting the batches that Megatron loads for a step into micro-batches of another size."""

from collections.abc import Iterator
from itertools import count
from typing import Any

import torch
from torch.utils._pytree import tree_flatten, tree_map

from dsbatch.device.timer import StepTimer

_OTHER_BATCHES = "the batches are not tensors of one shape with a row for each sample"


class LoadedStep:
    """One data iterator's batches in one step. Each is loaded only when it is needed, and then kept."""

    def __init__(self, source: Any, loaded_size: int, timer: StepTimer) -> None:
        self._source = source
        self._timer = timer
        self.loaded_size = loaded_size
        self.batches: list[Any] = []

    def micro_batches(self, size: int) -> Iterator[Any]:
        """Each has containers of its own, as Megatron's `get_batch` writes into its dict."""
        return map(self._timer.timed("data", self._rows), count(0, size), count(size, size))

    def holding(self, start: int, stop: int) -> list[Any]:
        """The loaded batches that have those rows of the step."""
        end = -(-stop // self.loaded_size)
        while len(self.batches) < end:
            self.batches.append(next(self._source))
        return self.batches[start // self.loaded_size : end]

    def obstacle(self, accumulation: int) -> str | None:
        """After the passes: why the batches cannot be cut. `accumulation` is the flags' own."""
        if len(self.batches) not in (0, accumulation):
            return "the forward step does not take one batch for each micro-batch"
        outlines = [self._outline(batch) for batch in self.batches]
        return (
            _OTHER_BATCHES if any(outline is None or outline != outlines[0] for outline in outlines) else None
        )

    def _outline(self, batch: Any) -> Any:
        leaves, structure = tree_flatten(batch)
        shapes = [getattr(leaf, "shape", ()) for leaf in leaves if leaf is not None]
        are_tensors = all(leaf is None or isinstance(leaf, torch.Tensor) for leaf in leaves)
        return (
            (structure, shapes)
            if are_tensors and all(shape[:1] == (self.loaded_size,) for shape in shapes)
            else None
        )

    def _rows(self, start: int, stop: int) -> Any:
        batches = self.holding(start, stop)
        if stop - start == self.loaded_size:
            return tree_map(lambda leaf: leaf, batches[0])
        first = start % self.loaded_size
        return tree_map(
            lambda *parts: _joined(parts)[first : first + stop - start] if parts[0] is not None else None,
            *batches,
        )


def _joined(parts: tuple[torch.Tensor, ...]) -> torch.Tensor:
    """It stays in pinned memory, from which the copy to the GPU is asynchronous."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if not first.is_pinned():
        return torch.cat(parts)
    shape = sum(map(len, parts)), *first.shape[1:]
    return torch.cat(parts, out=torch.empty(shape, dtype=first.dtype, pin_memory=True))

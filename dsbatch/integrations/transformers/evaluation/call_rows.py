"""The arguments of a call of a model, for some of their rows."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from dsbatch.data.collating import tensors_in
from dsbatch.integrations.transformers.loading import row_count
from dsbatch.integrations.transformers.media import PIXELS, image_tokens_by_row
from dsbatch.monitor.oom import Unproven

_GRID = "image_grid_thw"
_BY_IMAGE = PIXELS, _GRID, "image_sizes"


class CannotSplit(Unproven):
    """The message is a clause."""


class CallRows:
    def __init__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], image_token: int | None) -> None:
        self.whole = args, dict(kwargs)
        self._image_token = image_token
        self.count = row_count(dict(enumerate(args)) | dict(kwargs))
        self.size = max(1, sum(tensor.numel() for tensor in tensors_in(self.whole)))
        """The memory that the call needs is taken to grow with this."""

    def part(self, rows: range) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """A row keeps its padding. It raises `CannotSplit`."""
        args, kwargs = self.whole
        images = {}
        if self._image_bounds is not None:
            images = self._images_in(rows)
            kwargs = {name: value for name, value in kwargs.items() if name not in _BY_IMAGE}
        positions = kwargs.get("position_ids")
        if (
            isinstance(positions, torch.Tensor) and positions.dim() == 3
        ):  # A multimodal rope has its axes first.
            images["position_ids"] = positions[:, rows.start : rows.stop]
            kwargs = kwargs | {"position_ids": None}
        args, kwargs = tree_map(
            lambda value: self._rows_of(value, rows), (args, kwargs), is_leaf=self._is_by_row
        )
        return args, kwargs | images

    def _is_by_row(self, value: Any) -> bool:
        """True for a list with an item for each row, such as a detector's labels."""
        is_list = type(value) is list and len(value) == self.count
        return is_list and not all(isinstance(leaf, int | str) for leaf in tree_leaves(value))

    def _rows_of(self, value: Any, rows: range) -> Any:
        if self._is_by_row(value):
            return value[rows.start : rows.stop]
        if not isinstance(value, torch.Tensor) or not value.dim():
            return value
        if len(value) != self.count:
            raise CannotSplit("one of its tensors does not have a row for each sample")
        return value[rows.start : rows.stop]

    def _images_in(self, rows: range) -> dict[str, Any]:
        assert self._image_bounds is not None
        first, end = self._image_bounds[[rows.start, rows.stop]]
        kwargs = self.whole[1]
        images = {name: kwargs[name][first:end] for name in _BY_IMAGE if kwargs.get(name) is not None}
        if kwargs.get(_GRID) is not None:
            images[PIXELS] = kwargs[PIXELS][self._patch_bounds[first] : self._patch_bounds[end]]
        return images if first < end else {}

    @cached_property
    def _patch_bounds(self) -> np.ndarray:
        """Where each image starts, and the last ends. Without a grid, each image counts as one."""
        kwargs = self.whole[1]
        grid = kwargs.get(_GRID)
        patches = [1] * len(kwargs[PIXELS]) if grid is None else grid.prod(dim=1).tolist()
        return np.cumsum([0, *patches])

    @cached_property
    def _image_bounds(self) -> np.ndarray | None:
        """Each row's first image, where the images are listed apart from the rows."""
        kwargs = self.whole[1]
        tokens = image_tokens_by_row(kwargs, self._image_token)
        if tokens is None or not tokens.any() or kwargs[PIXELS].dim() > 4:
            return None
        # An image has tokens in proportion to its patches.
        by_row = np.cumsum([0, *tokens]) * self._patch_bounds[-1]
        by_image = self._patch_bounds * tokens.sum()
        if not np.isin(by_row, by_image).all():
            raise CannotSplit("its images cannot be matched to its rows")
        bounds: np.ndarray = np.searchsorted(by_image, by_row)
        return bounds

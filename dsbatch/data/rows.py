"""Taking some of a batch's samples, where each is a row of all its tensors."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch


class _NoRows(Exception):
    pass


def rows_of(batch: Any, count: int, rows: Sequence[int]) -> Any:
    """Those rows of a batch of `count` samples, or None if something in it belongs to the whole batch."""
    try:
        return _taken(batch, count, list(rows))
    except _NoRows:
        return None


def _taken(value: Any, count: int, rows: list[int]) -> Any:
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, torch.Tensor) and value.shape[:1] == (count,) and value.layout is torch.strided:
        # Plain indexing would look like mixup in the autograd graph.
        return value.index_select(0, torch.tensor(rows, device=value.device))
    if type(value) is dict:
        return {key: _taken(item, count, rows) for key, item in value.items()}
    if type(value) in (list, tuple):
        if len(value) == count and not any(isinstance(item, torch.Tensor | Mapping) for item in value):
            return type(value)(value[row] for row in rows)
        return type(value)(_taken(item, count, rows) for item in value)
    raise _NoRows

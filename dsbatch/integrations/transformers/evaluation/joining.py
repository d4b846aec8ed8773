"""Running a model's `forward` or `generate` on parts of a batch, and joining the results."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from dsbatch.data.collating import tensors_in
from dsbatch.integrations.transformers.evaluation.call_rows import CallRows, CannotSplit
from dsbatch.integrations.transformers.evaluation.whole_losses import WholeLosses
from dsbatch.monitor.user_state import is_unknown_code

_Path = tuple[Any, ...]
_OF_A_TOWER = "image_outputs", "video_outputs", "audio_outputs"
"""These fields have lists with an item for each image, and are not joined."""
_GIVEN_ALL_ROWS = "logits_processor", "stopping_criteria"
_ALLOWED_TOKENS = "prefix_allowed_tokens_fn"


def joined_outputs(
    forward: Callable[..., Any], call: CallRows, parts: Sequence[range], unread: Collection[str] = ()
) -> Any:
    """What `forward` would return for all `parts` at once. That lacks a cache and the `unread` fields."""
    losses = WholeLosses(tensors_in(call.whole))
    piles: dict[_Path, _Pile] = {}
    rows = sum(map(len, parts))

    def keep(path: _Path, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value if isinstance(value, int | float | str) else None
        if not value.dim():
            if not losses.is_whole(value):
                raise CannotSplit(
                    f"the model's {path[0] if path else 'output'} is no plain mean over samples"
                )
            return value
        if path not in piles:
            piles[path] = _Pile(value, math.ceil(len(value) * rows / len(part)))
        piles[path].add(value)
        return piles[path]

    outlines = []
    for part in parts:
        args, kwargs = call.part(part)
        with losses:
            outputs = forward(*args, **kwargs)
        losses.end_part()
        outlines.append(_mapped(keep, outputs, left_out={*unread, *_OF_A_TOWER}))
        del outputs
    outline = outlines[-1]
    if isinstance(outline, _Fields):  # A part without images lacks the field for their features.
        outline.update(
            {name: value for own in outlines for name, value in own.items() if name not in outline}
        )
    return _mapped(lambda _, value: value.rows if isinstance(value, _Pile) else value, outline)


def joined_sequences(generate: Callable[..., Any], fill: int, call: CallRows, parts: Sequence[range]) -> Any:
    """`fill` is the token that follows the end of a sequence."""
    for name in _GIVEN_ALL_ROWS:
        if any(is_unknown_code(rule.__module__) for rule in call.whole[1].get(name) or ()):
            raise CannotSplit(f"your {name} may depend on a sample's row in the batch")
    generated = []
    for part in parts:
        args, kwargs = call.part(part)
        if allowed := kwargs.get(_ALLOWED_TOKENS):
            kwargs[_ALLOWED_TOKENS] = partial(_with_row_offset, allowed, part.start)
        generated.append(generate(*args, **kwargs))
        if not isinstance(generated[-1], torch.Tensor):
            raise CannotSplit("generate returns more than the tokens")
    longest = max(tokens.shape[1] for tokens in generated)
    return torch.cat(
        [functional.pad(tokens, (0, longest - tokens.shape[1]), value=fill) for tokens in generated]
    )


def _with_row_offset(allowed: Callable[..., Any], first_row: int, row: int, tokens: torch.Tensor) -> Any:
    return allowed(first_row + row, tokens)


class _Pile:
    """The parts of one tensor. They go straight to their place, as `cat` would need the memory twice."""

    def __init__(self, like: torch.Tensor, expected_rows: int) -> None:
        self._buffer = like.new_empty(expected_rows, *like.shape[1:])
        self._filled = 0

    @property
    def rows(self) -> torch.Tensor:
        return self._buffer[: self._filled]

    def add(self, part: torch.Tensor) -> None:
        if part.shape[1:] != self._buffer.shape[1:]:
            raise CannotSplit("the shape of the model's outputs depends on the samples in a batch")
        end = self._filled + len(part)
        if end > len(self._buffer):
            self._buffer = torch.cat([self.rows, part])
        else:
            self._buffer[self._filled : end] = part
        self._filled = end


class _Fields(dict[Any, Any]):
    """A mapping's items and its class, as a `ModelOutput` takes nothing but tensors for its first field."""

    kind: type


def _mapped(
    function: Callable[[_Path, Any], Any], value: Any, path: _Path = (), left_out: Collection[str] = ()
) -> Any:
    """A mapping becomes `_Fields`, and those become a mapping of the first class again."""
    if isinstance(value, Mapping):
        names = (name for name in value if name not in left_out)
        fields = _Fields({name: _mapped(function, value[name], (*path, name)) for name in names})
        if isinstance(value, _Fields):
            return value.kind(**fields)
        fields.kind = type(value)
        return fields
    if isinstance(value, tuple | list):
        items = [_mapped(function, item, (*path, number)) for number, item in enumerate(value)]
        return getattr(value, "_make", type(value))(items)
    return function(path, value)

"""A checksum of each sample in a batch, without the padding that cannot reach the loss.

A micro-batch that is collated again must have the checksums of the loaded samples. That catches a collator
that drops, reorders, truncates or rescales samples by their batch, in the step in which it first does so.
Padding counts as harmless only on the right, and only under an attention mask or in a causal model.
"""

import zlib
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch

from dsbatch.data.masked_targets import IGNORED
from dsbatch.integrations.transformers.loading import row_count, token_length
from dsbatch.integrations.transformers.media import image_tokens_by_row

NO_DIGEST = -1
_LAYOUT = "cu_seq_lens", "max_length", "seq_idx", "position_ids", "text_position_ids", "rope_deltas"
"""The prefixes of entries that describe where the samples are in the batch."""
_MEDIA = "pixel_values", "image_", "video_", "second_per_grid"
"""Those of the entries in which a vision-language model's batch has a row for each image or patch."""
_MASK = "attention_mask"
_Row = dict[str, Any]


def digests_of(
    batch: Any, samples: Sequence[Any], is_causal: bool, image_token: int | None = None
) -> list[int]:
    """They are `NO_DIGEST` if the samples cannot be found in the batch."""
    rows = _rows_by_sample(batch, samples) if isinstance(batch, Mapping) else None
    if rows is None:
        return [NO_DIGEST] * len(samples)
    image_tokens = image_tokens_by_row(batch, image_token)
    if image_tokens is None or len(image_tokens) != len(samples):
        image_tokens = np.array([not _is_only_text(sample, batch) for sample in samples])
    contents = (b"".join(_content(row, is_causal) for row in own) for own in rows)
    return [
        zlib.crc32(content + (_media_shapes(batch) if has_media else b""))
        for content, has_media in zip(contents, image_tokens, strict=True)
    ]


def _media_shapes(batch: Mapping[str, Any]) -> bytes:
    """The size that a sample's images have in the batch, as a collator may pad those too."""
    media = [key for key in sorted(batch) if key.startswith(_MEDIA) and isinstance(batch[key], torch.Tensor)]
    return repr([batch[key].shape[1:] for key in media]).encode() if media else b""


def _is_only_text(sample: Any, batch: Mapping[str, Any]) -> bool:
    """An entry that the batch lacks may be an image, which the collator has loaded under another name."""
    return isinstance(sample, Mapping) and all(
        value is None or _length(value) == 0 or (key in batch and not key.startswith(_MEDIA))
        for key, value in sample.items()
    )


def _rows_by_sample(batch: Mapping[str, Any], samples: Sequence[Any]) -> list[list[_Row]] | None:
    skipped = (*_LAYOUT, *_MEDIA) if "input_ids" in batch else _LAYOUT
    entries = {
        key: _on_host(batch[key])
        for key in sorted(batch)
        if batch[key] is not None and not key.startswith(skipped)
    }
    count, rows = len(samples), row_count(batch)

    # A preference pair's two rows share an entry such as DPO's `ref_chosen_logps`.
    lengths = (rows, count) if rows == 2 * count else (rows,)

    def row(number: int) -> _Row:
        return {
            key: value[number % len(value)] if _length(value) in lengths else value
            for key, value in entries.items()
        }

    if rows in (count, 2 * count):  # A preference pair has a row in each half of the batch.
        return [[row(number) for number in range(first, rows, count)] for first in range(count)]
    ends = list(accumulate((token_length(sample) or 0 for sample in samples), initial=0))
    if rows != 1 or _length((flat := row(0)).get("input_ids")) != ends[-1]:
        return None
    return [
        [{key: value[start:end] if _length(value) == ends[-1] else value for key, value in flat.items()}]
        for start, end in pairwise(ends)
    ]


def _content(row: _Row, is_causal: bool) -> bytes:
    labels = row.get("labels")
    labelled = None
    if isinstance(labels, np.ndarray) and labels.ndim:
        labelled = _end_of(np.not_equal(labels, IGNORED))
    parts = []
    for key, value in row.items():
        mask = row.get(f"{key.partition('_')[0]}_{_MASK}", row.get(_MASK))
        has_mask = isinstance(mask, np.ndarray) and mask.ndim == 1 and _length(value) == len(mask)
        follows_labels = key == "labels" or key.startswith("decoder_") or is_causal
        if labelled is not None and follows_labels and _length(value) == _length(labels):
            value = value[:labelled]
        elif has_mask and key.startswith("prompt_"):
            value = value[mask != 0]  # TRL pads prompts on the left, and removes that padding itself.
        elif has_mask:
            value = value[: _end_of(np.asarray(mask) != 0)]
        if key.endswith(_MASK) and isinstance(value, np.ndarray) and (value == 1).all():
            continue  # Some collators leave out a mask that hides nothing.
        parts += [key.encode(), _as_bytes(value)]
    return b"".join(parts)


def _end_of(is_real: np.ndarray) -> int:
    """The position after the last that is real."""
    found = np.flatnonzero(is_real.any(axis=tuple(range(1, is_real.ndim))))
    return int(found[-1]) + 1 if len(found) else 0


def _length(value: Any) -> int | None:
    has_length = isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)
    return len(value) if has_length else None


def _on_host(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    value = value.detach().cpu().to_dense()
    return (value.float() if value.dtype is torch.bfloat16 else value).numpy()


def _as_bytes(value: Any) -> bytes:
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    if isinstance(value, torch.Tensor):
        return _as_bytes(_on_host(value))
    if isinstance(value, Mapping | list | tuple):
        return b"".join(map(_as_bytes, value.values() if isinstance(value, Mapping) else value))
    return repr(value).encode() if isinstance(value, str | int | float) else b""

"""Refuse a config.json whose sizes no model has, before transformers spends time and memory on it."""

import re
from typing import Any, NamedTuple

from dsbatch.errors import UnreadableError
from dsbatch.job_files.deepspeed.schema import shown
from dsbatch.job_files.syntax.document import KeyPath, dotted
from dsbatch.job_files.syntax.model_config import local_model_config

_MAX_LAYERS = 256


class _Range(NamedTuple):
    keys: str
    """A pattern."""
    lowest: int
    highest: int
    unit: str


_RANGES = (
    _Range(r"num_hidden_layers|n_layers?|num_layers|(en|de)coder_layers", 1, _MAX_LAYERS, "layers"),
    _Range(r"(num|n)_\w*layers?|depth", 0, _MAX_LAYERS, "layers"),
    _Range(
        r"\w*(layers?|depth)", -_MAX_LAYERS, _MAX_LAYERS, "layers"
    ),  # As the index `vision_feature_layer`.
    _Range(r"num_labels", 0, 100_000, "labels"),
    _Range(r"(num|n)_(\w+_)?experts", 0, 2**16, "experts"),
    _Range(r"num_(attention|key_value)_heads|n_heads?", 1, 4096, "heads"),
    _Range(r"hidden_size|n_embd|d_model", 1, 2**20, "features"),
    _Range(r"(moe_)?intermediate_size|n_inner|d_ff|ffn_dim|head_dim", 0, 2**22, "features"),
    _Range(r"vocab_size", 1, 2**24, "tokens"),
)
"""The first range that matches a key counts."""


def check_model_sizes(model: str, content: dict[str, Any], section: KeyPath = ()) -> None:
    for key, value in content.items():
        if isinstance(value, dict) and key not in ("id2label", "label2id"):
            check_model_sizes(model, value, (*section, key))
        elif type(value) in (int, float) and (fault := _fault(key, value)):
            raise UnreadableError(
                f"The config.json of {model} has {dotted((*section, key))} {shown(value)}, {fault}. "
                "Correct that value, or name another model."
            )


def _fault(key: str, value: float) -> str | None:
    allowed = next((allowed for allowed in _RANGES if re.fullmatch(allowed.keys, key[:100])), None)
    if not allowed or allowed.lowest <= value <= allowed.highest:
        return None
    if value > allowed.highest:
        return f"and more than {allowed.highest:,} {allowed.unit} is past dsbatch's limit"
    return f"and no model has that number of {allowed.unit}"


def check_local_model(model: str) -> None:
    """Check a model in a folder without importing transformers."""
    check_model_sizes(model, local_model_config(model))

"""Bring the schema's DeepSpeed sections into line with the installed DeepSpeed's own models."""

import copy
import json
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

import deepspeed
from deepspeed.compile.config import CompileConfig
from deepspeed.monitor.config import CometConfig, CSVConfig, TensorBoardConfig, WandbConfig
from deepspeed.runtime import config as deepspeed_config
from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
from pydantic import BaseModel

from dsbatch.job_files.deepspeed.schema import SCHEMA_FILE, schema

SECTIONS = {
    "fp16": DeepSpeedFP16Config,
    "bf16": DeepSpeedBF16Config,
    "bfloat16": DeepSpeedBF16Config,
    "zero_optimization": DeepSpeedZeroConfig,
    "tensor_parallel": TPTrainingConfig,
    "compile": CompileConfig,
    "tensorboard": TensorBoardConfig,
    "wandb": WandbConfig,
    "csv_monitor": CSVConfig,
    "comet": CometConfig,
}
TYPES = {bool: "boolean", int: "integer", float: "number", str: "string", Path: "string", NoneType: "null"}
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
REMOVED = {"description": "Removed from DeepSpeed.", "not": {}}


def section(model: type[BaseModel]) -> dict[str, Any]:
    keys = {}
    for name, field in model.model_fields.items():
        rule = rule_for(field.annotation)
        for bound in field.metadata:
            rule |= {
                word: getattr(bound, attribute)
                for attribute, word in BOUNDS.items()
                if hasattr(bound, attribute)
            }
        keys |= dict.fromkeys(filter(None, (field.alias, name)), rule)
    return {"type": ["object"], "additionalProperties": False, "properties": keys}


def rule_for(annotation: Any) -> dict[str, Any]:
    """A field's rule. DeepSpeed takes "auto" for any field, and a type with no JSON form is left open."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    first, null = options[0], [None] * (NoneType in options)
    if get_origin(first) is Literal:
        return {"enum": [*get_args(first), *null, "auto"]}
    if isinstance(first, type) and issubclass(first, Enum):
        return {"enum": [*(member.value for member in first), *null, "auto"]}
    if isinstance(first, type) and issubclass(first, BaseModel):
        return section(first) | {"type": ["object", *["null"] * len(null), "string"], "pattern": "^auto$"}
    if not all(option in TYPES for option in options):
        return {}
    types = [TYPES[option] for option in options]
    return {"type": types} if "string" in types else {"type": [*types, "string"], "pattern": "^auto$"}


def updated() -> dict[str, Any]:
    content = copy.deepcopy(schema())
    keys = {key: rule for key, rule in content["properties"].items() if rule != REMOVED}
    keys |= {name: section(model) for name, model in SECTIONS.items()}
    keys["bf16"]["type"].append("null")
    keys["zero_optimization"]["type"].append("boolean")
    keys["zero_optimization"]["properties"] |= dict.fromkeys(
        deepspeed_config._REMOVED_ZERO_CONFIG_KEYS, REMOVED
    )
    keys |= dict.fromkeys(deepspeed_config._REMOVED_TOP_LEVEL_CONFIG_KEYS, REMOVED)
    since = (
        content["x-deepspeed"]["unchanged_since"] if keys == schema()["properties"] else deepspeed.__version__
    )
    return content | {
        "x-deepspeed": {"version": deepspeed.__version__, "unchanged_since": since, "sections": [*SECTIONS]},
        "properties": keys,
    }


def formatted(value: Any, indent: str = "") -> str:
    """JSON with a line for each key's rule."""
    flat = json.dumps(value, ensure_ascii=False)
    if not isinstance(value, dict) or len(flat) <= 100:
        return flat
    lines = (f"{indent}  {json.dumps(key)}: {formatted(item, indent + '  ')}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


if __name__ == "__main__":
    SCHEMA_FILE.write_text(formatted(updated()) + "\n", encoding="utf-8")

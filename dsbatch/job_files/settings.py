"""The settings other than batch sizes that affect step time or memory, and their keys in a job."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.job_files.deepspeed.rules import zero_stage
from dsbatch.job_files.sizes import SIZE_NAMES, size_keys
from dsbatch.job_files.syntax.document import lookup, set_value

PRECISIONS = ("fp32", "bf16", "fp16")
_ZERO = "zero_optimization.stage"
_UNTESTED = "zero_allow_untested_optimizer"
_PER_ELEMENT = ("adam", "adamw", "adagrad", "adamax", "lion", "nadam", "radam", "rmsprop", "sgd")
CHANNELS_LAST, FUSED = "dsbatch.channels_last", "optimizer.params.fused"
DEFERRED_GRADIENTS, CUDA_GRAPHS = "dsbatch.deferred_gradients", "dsbatch.cuda_graphs"
SPEED_OPTIONS = (CHANNELS_LAST, FUSED, DEFERRED_GRADIENTS)
"""The options that `train` may add to a job by itself. They change only the rounding."""
CHECKPOINTING = "dsbatch.activation_checkpointing"
NORM_GROUP = "dsbatch.batch_norm_group"
_KEYS = {"channels_last": CHANNELS_LAST, "checkpointing": CHECKPOINTING, "fused": FUSED}


@dataclass(frozen=True)
class Settings:
    precision: str = "fp32"
    channels_last: bool | int = False
    """True or False applies to all layers. A number N, from 2 up, applies to the first N layers."""
    checkpointing: bool = False
    zero_stage: int = 0
    fused: bool = False

    @classmethod
    def of(cls, config: dict[str, Any]) -> "Settings":
        is_bf16 = any(lookup(config, key, "enabled") for key in ("bf16", "bfloat16"))
        return cls(
            "fp16" if lookup(config, "fp16", "enabled") else "bf16" if is_bf16 else "fp32",
            zero_stage=zero_stage(config),
            **{name: lookup(config, *key.split(".")) or False for name, key in _KEYS.items()},
        )

    @property
    def is_plain(self) -> bool:
        """True in fp32 at ZeRO 0, where DeepSpeed leaves the weights and their gradients where they are."""
        return self.precision == "fp32" and not self.zero_stage

    def is_channels_last(self, layer: int) -> bool:
        """True if the layer at this index uses the channels_last memory format."""
        return self.channels_last is True or layer < self.channels_last

    def options(self, config: dict[str, Any]) -> dict[str, Any]:
        """The overrides, with dotted keys as for `--set`, that give `config` these settings."""
        own = Settings.of(config)
        options: dict[str, Any] = {
            key: getattr(self, name)
            for name, key in _KEYS.items()
            if getattr(self, name) != getattr(own, name)
        }
        if self.precision != own.precision:
            bf16 = "bfloat16" if config.get("bf16") is None and "bfloat16" in config else "bf16"
            for precision, section in (("bf16", bf16), ("fp16", "fp16")):
                if precision in (self.precision, own.precision):
                    options[f"{section}.enabled"] = precision == self.precision
        if self.zero_stage != own.zero_stage:
            options[_ZERO] = self.zero_stage
        return options


def is_left_open(config: dict[str, Any], key: str) -> bool:
    """True if the job says nothing of the option with this dotted key. `foreach` rules out `fused`."""
    keys = (key, "optimizer.params.foreach") if key == FUSED else (key,)
    return all(lookup(config, *each.split(".")) is None for each in keys)


def added_options(config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """The speed options that `config` has, of those that the job `given` leaves open."""
    values = {key: lookup(config, *key.split(".")) for key in SPEED_OPTIONS}
    return {key: value for key, value in values.items() if value and is_left_open(given, key)}


def with_options(config: dict[str, Any], options: Mapping[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(config)
    for key, value in options.items():
        set_value(config, key.split("."), value)
    if options.get(_ZERO) and not config["optimizer"]["type"].lower().startswith("adam"):
        config[_UNTESTED] = True  # ZeRO needs this flag for optimizers that DeepSpeed has not tested.
    return config


def with_layout(config: dict[str, Any], sizes: Sizes, stages: int, cuts: list[int] | None) -> dict[str, Any]:
    """The job with these sizes and stages. Without `cuts`, its own are kept if `stages` is unchanged."""
    rest = {key: value for key, value in config.items() if key not in SIZE_NAMES}
    changed: dict[str, Any] = size_keys(sizes) | copy.deepcopy(rest)
    section = changed["dsbatch"]
    if section.get("stages", 1) != stages:
        section.pop("cuts", None)
    section["stages"] = stages
    if cuts:
        section["cuts"] = cuts
    return changed


def can_change_zero(config: dict[str, Any]) -> bool:
    """True if the ZeRO stage can be changed safely: the optimizer is element-wise, and nothing is offloaded.

    ZeRO updates a flat shard of the weights, which changes the result of an optimizer that works per tensor.
    """
    is_per_element = config["optimizer"]["type"].lower() in _PER_ELEMENT
    section = config.get("zero_optimization")
    is_offloaded = isinstance(section, dict) and any("offload" in key or key == "zenflow" for key in section)
    return is_per_element and not is_offloaded


def describe_options(options: Mapping[str, Any]) -> str:
    names = {key: name for name, key in _KEYS.items()}
    words = []
    for key, value in options.items():
        name = names.get(key) or key.removesuffix(".enabled").rpartition(".")[2]
        if key == _ZERO:
            words.append(f"ZeRO {value}")
        elif name == "channels_last" and type(value) is int:
            words.append(f"channels_last 0-{value - 1}")
        else:
            words.append(name if value is True else f"no {name}" if value is False else f"{key}={value}")
    return ", ".join(words)

"""Read a workload from the settings of the Hugging Face Trainer or TRL. Other tools extend this reader."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, ClassVar

from dsbatch.errors import UnreadableError
from dsbatch.fit.hugging_face.workload import (
    ALL_LINEAR,
    FLASH_ATTENTION,
    OPTIMIZERS,
    TRAINERS_OPTIMIZER,
    UNSTATED_LORA,
    Attention,
    Caveat,
    Direction,
    Lora,
    Pairs,
    Quantization,
    Workload,
)
from dsbatch.job_files.tools.job import ToolJob
from dsbatch.job_files.tools.options import ACCELERATE, UNKNOWN, as_size

_QUANTIZATION_KEYS = r"load_in_\d+bit|^quant(ization)?_(bits?|method)$|^bits$|^(gptq|q_lora)$"
_LIGER_SWITCHES = "use_liger_kernel", "enable_liger_kernel"
_NOT_MODELLED: dict[str, Direction] = {
    r"compile|^fp8|(^|_)(muon|galore|apollo|badam|adam_mini|kt|lisa_activated_layers)$": "lower or higher",
    r"^use_\w+_loss$|^loss_(scale|func)$|target_(regex|parameters)$": "lower or higher",
    r"(^|_)dora$|^teacher_model|^qat$": "higher",
    _QUANTIZATION_KEYS: "lower",
    r"liger|unsloth|_kernels?$|cross_entropy|tiled_mlp|_offloading$|use_logits_to_keep": "lower",
    r"^freeze_(?!vi|align|multi)|^unfrozen_|layers_to_transform": "lower",
}
"""The keys that the estimate does not model, as patterns, with the direction in which they move the peak."""
_OTHER_LOSSES = re.compile(r"(?<![a-z])(dpo|grpo|kto|rloo|orpo|cpo|ppo|gkd|reward|distill)")
_KEYS_OF_OTHER_LOSSES = (
    "beta",
    "num_generations",
    "reward_funcs",
    "max_completion_length",
    "rl",
    "rlhf_type",
)
_LORA_SWITCHES = "use_peft", "use_lora", "lora_enable"
_LEAN_OPTIMIZER = re.compile(r"\d_?bit|paged|lion|lomo|rmsprop|adagrad")


class WorkloadReader:
    model_keys: ClassVar[tuple[str, ...]] = ("model_name_or_path",)
    length_keys: ClassVar[tuple[str, ...]] = (
        "max_length",
        "max_seq_length",
        "block_size",
        "model_max_length",
    )
    optimizer_key: ClassVar[str] = "optim"
    eval_key: ClassVar[str] = "per_device_eval_batch_size"
    default_eval_batch: ClassVar[int] = 8

    def __init__(self, job: ToolJob) -> None:
        self.job, self.options = job, job.options

    def workload(self) -> Workload:
        """A model or a length that is not known is left empty, as the command line may give it."""
        model = self.options.value(self.options.first(*self.model_keys))
        attention, optimizer = self.attention(), str(self.value(self.optimizer_key, TRAINERS_OPTIMIZER))
        caveats = [*self.caveats()]
        if attention not in (None, *Attention):
            if not re.search("flash|^fa[234]$", str(attention)):
                caveats.append(Caveat(f"the attention {str(attention)[:40]}", "lower or higher"))
            attention = FLASH_ATTENTION
        if optimizer not in OPTIMIZERS:
            is_lean = _LEAN_OPTIMIZER.search(optimizer)
            caveats.append(
                Caveat(f"the optimizer {optimizer[:40]}", "lower" if is_lean else "lower or higher")
            )
            optimizer = TRAINERS_OPTIMIZER
        elif optimizer.startswith("paged"):
            caveats.append(Caveat("the paging of the optimizer's state to the host", "lower"))
        return Workload(
            model if isinstance(model, str) else "",
            self.length(),
            self.lora(),
            self.checkpointing(),
            self.is_reentrant(),
            attention,
            self.precision(),
            optimizer,
            is_padded=True,
            may_have_images=True,
            caveats=tuple(caveats),
            quantization=self.quantization(),
            has_liger=self.has_liger(),
            pairs=self.pairs(),
            eval_batch=self.eval_batch(),
            max_pixels=self.max_pixels(),
            has_frozen_tower=self.has_frozen_tower(),
        )

    @property
    def is_trl(self) -> bool:
        """TRL has leaner defaults than the Trainer, so a job must show that it is TRL's."""
        is_named = re.search(r"(^|/)trl[ /.]", self.options.program)
        own_keys = ("use_peft", "packing", "dataset_text_field", *["max_length"] * bool(self.job.settings))
        return type(self) is WorkloadReader and bool(is_named or any(map(self.options.has, own_keys)))

    def length(self) -> int:
        key = self.options.first(*self.length_keys)
        return (as_size(self.options.value(key)) or 0) if key in self.options.data else self.default_length()

    def default_length(self) -> int:
        return 1024 if self.is_trl else 0

    def lora(self) -> Lora | None:
        if not any(map(self.is_on, _LORA_SWITCHES)):
            return None
        rank = self.size(self.options.first("lora_r", "lora_rank"), 16)
        targets = self.names("lora_target_modules") or (None if self.is_trl else (ALL_LINEAR,))
        return self.lora_of(rank, targets, 0.05, "lora_modules_to_save")

    def quantization(self) -> Quantization | None:
        """None also for a kind that is not modelled."""
        bits = next((bits for bits in (4, 8) if self.is_on(f"load_in_{bits}bit")), None)
        is_double = self.is_on("use_bnb_nested_quant")
        return Quantization(bits=bits, is_double=is_double) if bits and self.lora() else None

    def has_liger(self) -> bool:
        return any(map(self.is_on, _LIGER_SWITCHES)) and not self.options.has("liger_kernel_config")

    def pairs(self) -> Pairs | None:
        """None also for a preference loss that is not modelled."""
        return None

    def max_pixels(self) -> int | None:
        return None

    def has_frozen_tower(self) -> bool:
        return False

    def expands_segments(self) -> bool:
        """True if the tool itself sets `expandable_segments`."""
        return False

    def eval_batch(self) -> int | None:
        strategy = self.options.value(self.options.first("eval_strategy", "evaluation_strategy"))
        evaluates = strategy in ("steps", "epoch") or self.options.value("do_eval") is True
        return self.size(self.eval_key, self.default_eval_batch) if evaluates else None

    def checkpointing(self) -> bool:
        return self.is_on(self._checkpointing_key, default=self.is_trl)

    def checkpointing_changes(self, is_on: bool) -> dict[str, bool]:
        """The keys to write to turn checkpointing on or off."""
        return {self._checkpointing_key: is_on}

    def is_reentrant(self) -> bool | None:
        value = self._checkpointing_arguments().get("use_reentrant")
        return value if isinstance(value, bool) else None

    def reentrant_changes(self) -> dict[str, bool]:
        """The keys to write to make checkpointing non-reentrant."""
        return {f"{self._checkpointing_key}_kwargs.use_reentrant": False}

    def attention(self) -> Any:
        return self.value("attn_implementation")

    def precision(self) -> Any:
        stated = (name for name in ("bf16", "fp16") if self.is_on(name))
        of_launcher = self.options.value(f"{ACCELERATE}.mixed_precision")
        default = "bf16" if self.is_trl and not self.options.has("bf16") else "fp32"
        return next(stated, of_launcher if of_launcher in ("bf16", "fp16") else default)

    def other_loss(self) -> str | None:
        """What shows that the job is neither pre-training nor supervised fine-tuning."""
        named = _OTHER_LOSSES.search(self.options.program.rpartition("/")[2])
        return named[0] if named else next(filter(self.options.value, _KEYS_OF_OTHER_LOSSES), None)

    def caveats(self) -> Iterator[Caveat]:
        for key in self.options.own_keys():
            direction = next((way for keys, way in _NOT_MODELLED.items() if re.search(keys, key)), None)
            if (
                direction
                and not self._is_modelled(key)
                and self.options.value(key) not in (None, False, "default")
            ):
                yield Caveat(key[:60], direction)
        if self._may_use_lora:
            yield UNSTATED_LORA
        if not self.pairs() and (sign := self.other_loss()):
            yield Caveat(
                f"the reference model and extra sequences of this kind of job ({sign[:40]})", "higher"
            )
        elif self.is_trl and not self.has_liger():
            yield Caveat("the chunked loss of TRL's newer releases", "lower")
        if self._checkpointing_arguments().get("every_n_layers", 1) != 1:
            yield Caveat("every_n_layers", "higher")
        if self._checkpointing_arguments().get("offload") or str(
            self.value(self._checkpointing_key)
        ).startswith("offload"):
            yield Caveat("offloaded checkpoints", "lower")
        if max(self.job.tool.splits(self.options).values()) > 1:
            yield Caveat("tensor or context parallelism", "lower")
        if self.options.is_open:
            yield Caveat("the settings that are known only when the script runs", "lower or higher")

    def value(self, key: str, default: Any = None) -> Any:
        if (value := self.options.value(key)) is UNKNOWN:
            raise self.error(key, "is unknown without running the script. Set its variable with --env.")
        return default if value is None else value

    def is_on(self, key: str, default: bool = False) -> bool:
        return str(self.value(key, default)).lower() not in ("false", "no", "0")

    def size(self, key: str, default: int | None = None) -> int:
        if not (size := as_size(self.value(key, default))):
            raise self.error(key, "must be a whole number from 1 up.")
        return size

    def names(self, key: str) -> tuple[str, ...]:
        value = self.value(key, [])
        return tuple(map(str, value) if isinstance(value, list) else str(value).replace(",", " ").split())

    def lora_of(self, rank: int, targets: tuple[str, ...] | None, dropout: float, trained_key: str) -> Lora:
        try:
            dropout = float(self.value("lora_dropout", dropout))
        except (TypeError, ValueError):
            raise self.error("lora_dropout", "must be a number.") from None
        is_all = targets and {ALL_LINEAR, "all"} & {*targets}
        return Lora(rank, ALL_LINEAR if is_all else targets, dropout, self.names(trained_key))

    def error(self, key: str, text: str) -> UnreadableError:
        mark = self.options.mark_of((key,))
        return UnreadableError(f"{mark.file}:{mark.line}: {key} {text}")

    def _is_modelled(self, key: str) -> bool:
        if re.search(_QUANTIZATION_KEYS, key):
            return self.quantization() is not None
        return key in _LIGER_SWITCHES and self.has_liger()

    @property
    def _may_use_lora(self) -> bool:
        """A program such as FastChat's takes LoRA's settings, and has no switch for it."""
        has_settings = any(key.startswith("lora_") for key in self.options.own_keys())
        has_switch = self.is_trl or any(map(self.options.has, _LORA_SWITCHES))
        return type(self) is WorkloadReader and has_settings and not has_switch

    @property
    def _checkpointing_key(self) -> str:
        return self.options.first("gradient_checkpointing", "activation_checkpointing")

    def _checkpointing_arguments(self) -> dict[str, Any]:
        given = self.value(f"{self._checkpointing_key}_kwargs")
        with suppress(TypeError, ValueError, RecursionError):
            given = json.loads(given)
        return given if isinstance(given, dict) else {}

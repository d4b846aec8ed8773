"""Megatron's flags as plain values, some of which may be unknown."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from dsbatch.batch import MAX_SIZE

GPUS = "gpus"
"""Not a flag, but kept beside them."""
TP = "tensor-model-parallel-size"
PP = "pipeline-model-parallel-size"
MICRO = "micro-batch-size"
GLOBAL = "global-batch-size"
HEADS = "num-attention-heads"
LAYERS = "num-layers"
SEQUENCE = "seq-length"
SCHEDULE = "step-batch-size-schedule"
RAMP = "rampup-batch-size"
LAYERS_PER_VIRTUAL = "num-layers-per-virtual-pipeline-stage"
VIRTUAL_STAGES = "num-virtual-stages-per-pipeline-rank"
LAYOUT = "pipeline-model-parallel-layout"
END_LAYERS = ("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers")
NUMBERS = (
    *(GPUS, TP, PP, "context-parallel-size", "ds-sequence-parallel-size", MICRO, GLOBAL),
    *(LAYERS, "encoder-num-layers", "hidden-size", "ffn-hidden-size", HEADS, "kv-channels"),
    *("num-query-groups", "num-key-value-heads", SEQUENCE, "encoder-seq-length", "max-position-embeddings"),
    *("num-experts", "expert-model-parallel-size", "moe-expert-parallel-size", "expert-tensor-parallel-size"),
    *(LAYERS_PER_VIRTUAL, VIRTUAL_STAGES, *END_LAYERS, "eval-micro-batch-size", "eval-global-batch-size"),
)
"""The sizes that the rules are about."""
_OF_DEEPSPEED = (
    *("deepspeed", "deepspeed-config", "zero-stage", "no-pipeline-parallel", "ds-sequence-parallel-size"),
    *(
        "moe-expert-parallel-size",
        "num-key-value-heads",
        "train-tokens",
        "deepspeed-activation-checkpointing",
    ),
)
Setting = int | str | bool
"""A flag's value. For a switch, whether it is given."""


class UnknownError(Exception):
    """The flag in its argument has no value that can be relied on."""


@dataclass(frozen=True)
class Arguments:
    values: Mapping[str, tuple[str, ...] | None]
    """By a flag's name without its leading dashes; None where they are not known."""
    is_open: bool = False
    """Whether flags that are not here may be given too."""

    def changed(self, settings: Mapping[str, Setting]) -> "Arguments":
        given = {flag: () if value is True else tuple(str(value).split()) for flag, value in settings.items()}
        values = {**self.values, **given}
        return replace(
            self, values={flag: words for flag, words in values.items() if settings.get(flag) is not False}
        )

    @property
    def is_deepspeed(self) -> bool:
        """Whether the flags are Megatron-DeepSpeed's, and not Megatron-LM's."""
        return any(flag in self.values for flag in _OF_DEEPSPEED)

    @property
    def cp_flag(self) -> str:
        return "ds-sequence-parallel-size" if self.is_deepspeed else "context-parallel-size"

    @property
    def ep_flag(self) -> str:
        return "moe-expert-parallel-size" if self.is_deepspeed else "expert-model-parallel-size"

    def has(self, flag: str) -> bool:
        return self.words(flag) is not None

    def words(self, flag: str) -> tuple[str, ...] | None:
        """None if the flag is not given."""
        if self.values.get(flag) is None and (flag in self.values or self.is_open or flag == GPUS):
            raise UnknownError(flag)
        return self.values.get(flag)

    def word(self, flag: str, default: str = "") -> str:
        return next(iter(self.words(flag) or ()), default)

    def number(self, flag: str, default: int = 0) -> int:
        if not self.has(flag):
            return default
        if not (size := size_of(self.word(flag))):
            raise UnknownError(flag)
        return size

    def needed(self, *flags: str) -> int:
        """The first of these that is given."""
        for flag in flags:
            if size := self.number(flag):
                return size
        raise UnknownError(flags[0])

    @property
    def tp(self) -> int:
        """Megatron-DeepSpeed lowers this and `pp` to what the GPUs allow."""
        size, gpus = self.number(TP, 1), self.values.get(GPUS)
        return min(size, self.number(GPUS)) if self.is_deepspeed and gpus else size

    @property
    def pp(self) -> int:
        size, gpus = self.number(PP, 1), self.values.get(GPUS)
        return min(size, self.number(GPUS) // self.tp) if self.is_deepspeed and gpus else size

    @property
    def cp(self) -> int:
        return self.number(self.cp_flag, 1)

    @property
    def parallel(self) -> dict[str, int]:
        """As `solve` takes them."""
        return {"gpus": self.number(GPUS), "tp": self.tp, "pp": self.pp, "cp": self.cp}

    @property
    def has_deepspeeds_pipeline(self) -> bool:
        """It deals out the layers by itself."""
        return self.is_deepspeed and self.has("deepspeed") and not self.has("no-pipeline-parallel")

    @property
    def query_groups(self) -> int:
        if self.is_deepspeed:
            return self.needed("num-key-value-heads", HEADS)
        return self.number("num-query-groups", 1) if self.has("group-query-attention") else self.needed(HEADS)

    @property
    def places(self) -> int:
        """The layers, and the embedding and the loss where they count as one."""
        extra = sum(self.has(f"account-for-{part}-in-pipeline-split") for part in ("embedding", "loss"))
        return self.needed(LAYERS) + extra

    @property
    def segments(self) -> int:
        """The stages that a layout or a hybrid pattern spells out, or 0."""
        if self.has(LAYOUT):
            text = self.word(LAYOUT).strip("'\"")
            repeats = re.findall(r"(?:\(([^()]*)\)|(.))\*([0-9]{1,4})", text)
            return (
                1
                + text.count("|")
                + sum((group + char).count("|") * (int(n) - 1) for group, char, n in repeats)
            )
        pattern = self.word("hybrid-layer-pattern") or self.word("hybrid-override-pattern")
        return pattern.split("/")[0].count("|") + 1 if pattern else 0

    @property
    def virtual_stages(self) -> int:
        """On each rank."""
        if self.segments:
            return max(1, self.segments // self.pp)
        if self.has(LAYERS_PER_VIRTUAL):
            return max(1, self.places // self.pp // self.number(LAYERS_PER_VIRTUAL))
        return self.number(VIRTUAL_STAGES, 1)


def size_of(word: str) -> int | None:
    """As Python's `int` reads it, which allows `1_000`."""
    is_whole = re.fullmatch(r"\s*\+?[0-9](_?[0-9]){0,17}\s*", word)
    return int(word) if is_whole and 0 < int(word) <= MAX_SIZE else None

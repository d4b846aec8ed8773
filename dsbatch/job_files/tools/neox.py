"""GPT-NeoX, whose YAML mixes its own keys with those of DeeperSpeed, its fork of DeepSpeed.

That fork ignores keys that DeepSpeed refuses, so DeepSpeed's schema does not apply.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from dsbatch.batch import Sizes, divisors
from dsbatch.job_files.deepspeed.batch_rules import bubble_findings
from dsbatch.job_files.deepspeed.rules import zero_stage
from dsbatch.job_files.findings import Finding, Setting, error
from dsbatch.job_files.offers import nearest_first, setting
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY, SIZE_NAMES, size_keys
from dsbatch.job_files.syntax.values import UnknownError
from dsbatch.job_files.tools.base import Rule, Tool
from dsbatch.job_files.tools.options import Options, as_size

_PP, _TP, _STAGE = "pipe_parallel_size", "model_parallel_size", "zero_optimization.stage"
_HIDDEN, _HEADS, _KV_HEADS, _EXPERTS = "hidden_size", "num_attention_heads", "num_kv_heads", "moe_num_experts"
_SEQUENCE, _POSITIONS = "seq_length", "max_position_embeddings"
_OWN_KEYS = (
    _TP,
    "train_iters",
    "lr_decay_iters",
    "data_impl",
    "checkpoint_factor",
    "global_num_gpus",
    "pos_emb",
)


class NeoX(Tool):
    name = "GPT-NeoX"
    batch_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {name: (key,) for key, name in SIZE_NAMES.items()}
    split_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {"pp": (_PP,), "tp": (_TP,)}
    other_sizes = (_HIDDEN, _HEADS, _KV_HEADS, _EXPERTS, _SEQUENCE, _POSITIONS)
    world_keys = ("global_num_gpus",)
    converts_text = False
    extends_deepspeed = True

    def claims(self, options: Options) -> bool:
        has_batch = any(key in options.data for key in (MICRO_KEY, GLOBAL_KEY))
        return options.has(_PP) or (has_batch and any(map(options.has, _OWN_KEYS)))

    def refusal(self, options: Options) -> str | None:
        return None  # GPT-NeoX refuses every key that it does not know.

    def stated(self, options: Options) -> dict[str, int]:
        if not options.has(MICRO_KEY) and not options.has(GLOBAL_KEY):
            raise UnknownError(MICRO_KEY)
        return {name: options.size(key) for key, name in SIZE_NAMES.items() if options.has(key)}

    def batch_changes(self, options: Options, sizes: Sizes) -> dict[str, Setting]:
        present = [key for key in SIZE_NAMES if options.has(key)]
        if not {MICRO_KEY, GLOBAL_KEY} & {*present}:
            raise UnknownError(MICRO_KEY)
        needed = [ACCUMULATION_KEY] if len(present) == 1 and sizes.accumulation > 1 else []
        wanted = size_keys(sizes)
        return {key: wanted[key] for key in (*present, *needed) if options.value(key) != wanted[key]}

    def rules(self) -> Sequence[Rule]:
        return _other_files, _head_counts, _model_sizes, _zero_findings, self._bubble

    def _bubble(self, options: Options) -> Iterator[Finding]:
        return bubble_findings(options.data, self.sizes(options), options.split(_PP))


def _other_files(options: Options) -> Iterator[Finding]:
    merges = "GPT-NeoX merges the files on its command line"
    if not options.has(MICRO_KEY) and not options.has(GLOBAL_KEY):
        yield Finding(
            "warning",
            (),
            f"The batch sizes are unknown: {merges}, and this has none.",
            "Check that file too.",
        )
    if not options.has(_PP) and not options.has(_TP):
        cause = f"The parallel sizes are taken as 1: {merges}, and this has none."
        yield Finding("note", (), cause, "If another file sets them, give --pp and --tp.")


def _head_counts(options: Options) -> Iterator[Finding]:
    tp, layers = options.split(_TP), str(options.value("attention_config"))
    if "rwkv" in layers and tp > 1:
        yield error(_TP, f"RWKV layers need {_TP} 1.", setting(_TP, 1))
    keys = (_HIDDEN,) if "mamba" in layers else (_HIDDEN, _HEADS, _KV_HEADS)
    for key in (*keys, *[_EXPERTS] * (options.split(_EXPERTS) > 1)):
        if (size := as_size(options.value(key))) and size % tp:
            cause = f"{_TP} {tp} does not divide {key} {size}."
            yield error(_TP, cause, setting(_TP, *nearest_first(divisors(size), tp)))
            return


def _model_sizes(options: Options) -> Iterator[Finding]:
    hidden, heads, kv_heads, length, positions = (
        as_size(options.value(key)) for key in (_HIDDEN, _HEADS, _KV_HEADS, _SEQUENCE, _POSITIONS)
    )
    if hidden and heads and hidden % heads and "mamba" not in str(options.value("attention_config")):
        cause = f"{_HEADS} {heads} does not divide {_HIDDEN} {hidden}."
        yield error(_HEADS, cause, setting(_HEADS, *nearest_first(divisors(hidden), heads)))
    if heads and kv_heads and heads % kv_heads:
        cause = f"{_KV_HEADS} {kv_heads} does not divide {_HEADS} {heads}."
        yield error(_KV_HEADS, cause, setting(_KV_HEADS, *nearest_first(divisors(heads), kv_heads)))
    if length and positions and length > positions:
        cause = f"{_SEQUENCE} {length} is above {_POSITIONS} {positions}."
        yield error(_SEQUENCE, cause, setting(_POSITIONS, length), setting(_SEQUENCE, positions))


def _zero_findings(options: Options) -> Iterator[Finding]:
    if (stage := zero_stage(options.data)) < 2:
        return
    if options.split(_EXPERTS) > 1:
        yield error(_STAGE, f"GPT-NeoX's experts do not run at ZeRO stage {stage}.", setting(_STAGE, 1))
    elif options.value(_PP):
        cause = f"ZeRO stage {stage} cannot run on DeepSpeed's pipeline engine, which any {_PP} above 0 uses."
        yield error(_STAGE, cause, setting(_STAGE, 1), setting(_PP, 0))

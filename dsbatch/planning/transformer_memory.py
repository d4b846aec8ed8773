"""A Megatron transformer's memory on each stage, estimated from its flags.

Activations follow Korthikanti et al. 2022, extended to grouped queries, gated MLPs and experts.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from dsbatch.jobs.findings import GPUS
from dsbatch.jobs.megatron.arguments import END_LAYERS, HEADS, LAYERS, MICRO, SEQUENCE, Arguments
from dsbatch.units import GIB

GPT2_VOCABULARY = 50_257
_VOCABULARIES = {
    "GPT2BPETokenizer": GPT2_VOCABULARY,
    "Llama2Tokenizer": 32_000,
    "BertWordPieceLowerCase": 30_522,
}
_OUTSIDE_BYTES = 1.5 * GIB  # The CUDA context and NCCL's buffers.
_FRAGMENTATION = 0.05


@dataclass(frozen=True)
class Memory:
    """Bytes on one rank."""

    weights: int
    """The weights and their gradients."""
    optimizer: int
    activations: int
    overhead: int

    @property
    def total(self) -> int:
        return self.weights + self.optimizer + self.activations + self.overhead


def vocabulary(arguments: Arguments) -> int | None:
    """The vocabulary size before padding, or None if only the tokenizer knows it."""
    for flag in ("padded-vocab-size", "pad-vocab-size-to", "vocab-size"):
        if size := arguments.number(flag):
            return size
    return _VOCABULARIES.get(
        arguments.word("tokenizer-type", "GPT2BPETokenizer" if "merge-file" in arguments.values else "")
    )


def bubble_fraction(stages: int, accumulation: int, virtual_stages: int) -> float:
    return (stages - 1) / (accumulation * virtual_stages + stages - 1)


class Transformer:
    """A transformer's memory model. It raises `UnknownError` if a size that it needs is not known."""

    def __init__(self, arguments: Arguments, accumulation: int, zero_stage: int = 0) -> None:
        self._given = given = arguments
        self._accumulation, self._zero_stage = accumulation, zero_stage
        self._tp, self._pp, self._virtual = given.tp, given.pp, given.virtual_stages
        self._layers, self._hidden, self._heads = (
            given.needed(LAYERS),
            given.needed("hidden-size"),
            given.needed(HEADS),
        )
        self._is_gated = given.has("swiglu") or given.has("quick-geglu")
        usual = self._hidden * 8 // 3 // 64 * 64 if self._is_gated else 4 * self._hidden
        self._ffn = given.number("ffn-hidden-size", usual)
        self._experts = given.number("num-experts") if given.number("num-experts") > 1 else 0
        self._expert_ffn = given.number("moe-ffn-hidden-size", self._ffn)
        self._shared_ffn = given.number("moe-shared-expert-intermediate-size")
        self._moe_fraction = self._fraction_of_moe_layers()
        unit = given.number("make-vocab-size-divisible-by", 128) * self._tp
        self._vocabulary = math.ceil((vocabulary(given) or GPT2_VOCABULARY) / unit) * unit
        self._width = 2 if given.has("fp16") or given.has("bf16") else 4
        self._tokens = given.needed(MICRO) * given.needed(SEQUENCE) / given.cp
        self._sequence_shards = self._tp if given.has("sequence-parallel") else 1

    def stages(self) -> Iterator[Memory]:
        for stage, layers in enumerate(self.layers_by_stage()):
            dense, of_experts = self.parameters(stage, layers)
            ranks_per_stage = self._given.number(GPUS) // self._pp
            pairs = (
                (dense, self._bytes_per_parameter(ranks_per_stage / self._tp)),
                (of_experts, self._bytes_per_parameter(max(1, ranks_per_stage / self._expert_shards))),
            )
            weights, optimizer = (sum(count * each[part] for count, each in pairs) for part in (0, 1))
            activations = self._activations(stage, layers)
            overhead = _OUTSIDE_BYTES + _FRAGMENTATION * (weights + optimizer + activations)
            yield Memory(*map(round, (weights, optimizer, activations, overhead)))

    def layers_by_stage(self) -> list[float]:
        given, pp = self._given, self._pp
        first, last = map(given.number, END_LAYERS)
        if first or last:
            middle = pp - bool(first) - bool(last)
            return [
                *[first] * bool(first),
                *[(self._layers - first - last) / (middle or 1)] * middle,
                *[last] * bool(last),
            ]
        counts: list[float] = [math.ceil(given.layers_to_partition / pp)] * pp
        counts[0] -= given.has("account-for-embedding-in-pipeline-split")
        counts[-1] -= given.has("account-for-loss-in-pipeline-split")
        return counts

    def parameters(self, stage: int, layers: float) -> tuple[float, float]:
        """The number of parameters on one rank: those outside the experts, and those of the experts."""
        given, hidden, moe_fraction, is_last = (
            self._given,
            self._hidden,
            self._moe_fraction,
            stage == self._pp - 1,
        )
        layers += given.number("mtp-num-layers") * is_last
        per_unit = (3 if self._is_gated else 2) * hidden
        norm = hidden * (1 if given.word("normalization").lower() == "rmsnorm" else 2)
        sharded = self._attention_parameters() + per_unit * (
            (1 - moe_fraction) * self._ffn + moe_fraction * self._shared_ffn
        )
        tables = (stage == 0) + (
            is_last and (self._pp > 1 or given.has("untie-embeddings-and-output-weights"))
        )
        dense = (
            layers * (sharded / self._tp + 2 * norm + moe_fraction * self._experts * hidden) + norm * is_last
        )
        dense += tables * self._vocabulary * hidden / self._tp
        return (
            dense,
            layers * moe_fraction * self._experts * per_unit * self._expert_ffn / self._expert_shards,
        )

    def layer_bytes(self) -> float:
        """The bytes that one layer saves for backward per micro-batch, without full recomputation."""
        given, hidden, width, moe_fraction = self._given, self._hidden, self._width, self._moe_fraction
        whole = 4 * width * hidden + 2 * hidden * self._drops("hidden-dropout")
        queries, keys = self._attention_widths()
        per_unit, chosen = (
            (3 if self._is_gated else 2) * width,
            given.number("moe-router-topk", given.number("topk", 2)),
        )
        of_experts = per_unit * (chosen * self._expert_ffn + self._shared_ffn) + 2 * chosen * width * hidden
        sharded = (
            2 * width * (queries + keys)
            + (1 - moe_fraction) * per_unit * self._ffn
            + moe_fraction * of_experts
        )
        if self._keeps_scores():
            sharded += (
                (width + (1 + width) * self._drops("attention-dropout"))
                * self._heads
                * given.needed(SEQUENCE)
            )
        return self._tokens * (whole / self._sequence_shards + sharded / self._tp)

    def _activations(self, stage: int, layers: float) -> float:
        given, later = self._given, self._pp - stage
        held: float = min(later, self._accumulation)
        if self._virtual > 1:  # In model chunks: the warm-up of the interleaved schedule, plus one.
            chunks = 2 * (later - 1) + (self._virtual - 1) * self._pp + 1
            held = min(chunks / self._virtual, self._accumulation)
        state = self._tokens * self._hidden * self._width / self._sequence_shards
        group, redone = 1, 0.0
        if given.word("recompute-granularity") == "full" or given.has("checkpoint-activations"):
            group, redone = (
                given.number("recompute-num-layers", given.number("checkpoint-num-layers", 1)),
                layers,
            )
            if given.word("recompute-method") == "block":
                group, redone = 1, min(layers, group * self._virtual)
        kept = held * ((layers - redone) * self.layer_bytes() + redone / group * state)
        kept += group * self.layer_bytes() * bool(redone)
        if later == 1:  # The last norm's and the output layer's inputs; the logits, and their copy in fp32.
            kept += 2 * state + self._tokens * self._vocabulary / self._tp * (4 + self._width % 4)
        return kept

    def _bytes_per_parameter(self, ranks: float) -> tuple[float, float]:
        """The bytes for a weight with its gradient, and for Adam's state with the fp32 master copies."""
        given, width = self._given, self._width
        in_fp32 = given.has("bf16") or given.has("accumulate-allreduce-grads-in-fp32")
        gradient = 4 if in_fp32 and self._zero_stage < 2 else width
        state = 8 + (width == 2) * (4 + 4 * (gradient == 2 and not self._zero_stage))
        stage = self._zero_stage or int(
            given.has("use-distributed-optimizer") or (given.has("deepspeed") and in_fp32)
        )
        if given.has("use-megatron-fsdp") or given.has("use-torch-fsdp2"):
            stage = {"no_shard": 0, "optim": 1, "optim_grads": 2}.get(
                given.word("data-parallel-sharding-strategy"), 3
            )
        fractions = [1 / ranks if stage >= least else 1 for least in (3, 2, 1)]
        return width * fractions[0] + gradient * fractions[1], state * fractions[2]

    @property
    def _expert_shards(self) -> int:
        given = self._given
        return given.number(given.ep_flag, 1) * given.number("expert-tensor-parallel-size", self._tp)

    def _attention_widths(self) -> tuple[float, float]:
        given = self._given
        if given.has("multi-latent-attention"):
            head = given.number("qk-head-dim", 128) + given.number("qk-pos-emb-head-dim", 64)
            width = self._heads * (head + given.number("v-head-dim", 128)) / 2
            return width, width
        head = given.number("kv-channels", self._hidden // self._heads)
        return self._heads * head, given.query_groups * head

    def _attention_parameters(self) -> float:
        given, hidden, heads = self._given, self._hidden, self._heads
        if not given.has("multi-latent-attention"):
            return 2 * hidden * sum(self._attention_widths())
        plain, rotary, value = (
            given.number(f"{name}-head-dim", size)
            for name, size in (("qk", 128), ("qk-pos-emb", 64), ("v", 128))
        )
        rank = given.number("q-lora-rank")
        queries = rank * (hidden + heads * (plain + rotary)) if rank else hidden * heads * (plain + rotary)
        return (
            queries
            + given.number("kv-lora-rank", 32) * (hidden + heads * (plain + value))
            + hidden * (rotary + heads * value)
        )

    def _keeps_scores(self) -> bool:
        """True if attention scores are saved, which fused attention and selective recomputation avoid."""
        given = self._given
        is_selective = (
            given.has("recompute-activations") or given.word("recompute-granularity") == "selective"
        )
        if is_selective and "core_attn" in (given.words("recompute-modules") or ("core_attn",)):
            return False
        if given.word("attention-backend") in ("unfused", "local"):
            return True
        is_local = given.is_deepspeed or given.word("transformer-impl") == "local"
        return is_local and not any(flag.startswith("use-flash-attn") for flag in given.values)

    def _drops(self, flag: str) -> bool:
        return not re.fullmatch(r"[0.]+", self._given.word(flag, "0.1"))

    def _fraction_of_moe_layers(self) -> float:
        given = self._given
        if not self._experts:
            return 0
        if given.is_deepspeed:
            return 1 / given.number("expert-interval", 2)
        pattern = given.word("moe-layer-freq", "1")
        if re.fullmatch("[1-9][0-9]{0,8}", pattern):
            return 1 / int(pattern)
        runs = re.findall(r"\[([01, ]+)\](?:\*([0-9]{1,4}))?", pattern)
        ones, zeros = (sum(digits.count(digit) * int(times or 1) for digits, times in runs) for digit in "10")
        return ones / (ones + zeros) if ones else 1

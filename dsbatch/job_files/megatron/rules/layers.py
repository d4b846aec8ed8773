"""Rules on the inside of a layer: its heads, its widths and the sequence that it splits."""

from collections.abc import Iterator

from dsbatch.job_files.findings import Finding, error
from dsbatch.job_files.megatron.arguments import (
    CP,
    EXPERTS,
    HEADS,
    HIDDEN,
    LAYERS,
    PP,
    SEQUENCE,
    SEQUENCE_PARALLEL,
    TP,
    Arguments,
)
from dsbatch.job_files.megatron.layer_lists import layer_list
from dsbatch.job_files.megatron.rules.proposals import dividing, dropping, multiples, to_divisors
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.values import size_of

_POSITIONS = "max-position-embeddings"
_MAMBA_HEAD_SIZE, _MAMBA_GROUPS, _MAMBA_EXPANSION = 64, 8, 2
_LINEAR_HEADS = {"linear-num-key-heads": 16, "linear-num-value-heads": 32}


def _heads(arguments: Arguments) -> Iterator[Finding]:
    heads, tp = arguments.needed(HEADS), arguments.tp
    yield from dividing(TP, tp, heads, "the attention heads")
    if arguments.is_deepspeed:
        yield from dividing(arguments.cp_flag, arguments.cp, heads, "the attention heads")
    groups = arguments.query_groups
    if not heads % tp and groups % tp and (arguments.is_deepspeed or tp % groups):
        yield from dividing(TP, tp, groups, "the query groups")
    elif not heads % tp and arguments.words("cp-comm-type") == ("a2a",):
        what = "the query groups of a tensor-parallel rank, which --cp-comm-type a2a splits"
        yield from dividing(CP, arguments.cp, max(1, groups // tp), what, setting("cp-comm-type", "p2p"))


def _has_dense_mlps(arguments: Arguments) -> bool:
    if pattern := arguments.hybrid_pattern:
        return "-" in pattern
    if arguments.is_deepspeed or arguments.values.get(EXPERTS) is None:
        return True
    text = "".join(arguments.words("moe-layer-freq") or ("1",))
    return (size_of(text) or 1) > 1 or 0 in (layer_list(text) or ())


def _mlp_width(arguments: Arguments) -> Iterator[Finding]:
    if _has_dense_mlps(arguments):
        what = "--ffn-hidden-size" if arguments.has("ffn-hidden-size") else "the default --ffn-hidden-size"
        yield from dividing(TP, arguments.tp, arguments.ffn_hidden_size, what)


def _vocabulary(arguments: Arguments) -> Iterator[Finding]:
    flag, tp = "padded-vocab-size", arguments.tp
    size = arguments.needed(flag)
    yield from dividing(TP, tp, size, f"--{flag}", setting(flag, size + -size % tp))


def _mamba(arguments: Arguments) -> Iterator[Finding]:
    if "M" not in arguments.hybrid_pattern:
        return
    tp, groups = arguments.tp, arguments.number("mamba-num-groups", _MAMBA_GROUPS)
    heads = arguments.number("mamba-num-heads") or (
        _MAMBA_EXPANSION * arguments.needed(HIDDEN) // arguments.number("mamba-head-dim", _MAMBA_HEAD_SIZE)
    )
    if heads % groups:
        yield from dividing("mamba-num-groups", groups, heads, "the Mamba heads")
    elif groups % tp:
        yield from dividing(TP, tp, groups, "the Mamba groups")
    else:
        yield from dividing(CP, arguments.cp, heads // tp, "the Mamba heads of a tensor-parallel rank")


def _linear_attention(arguments: Arguments) -> Iterator[Finding]:
    if arguments.word("experimental-attention-variant") == "gated_delta_net":
        for flag, default in _LINEAR_HEADS.items():
            yield from dividing(TP, arguments.tp, arguments.number(flag, default), f"--{flag}")


def _sequence(arguments: Arguments) -> Iterator[Finding]:
    length, flag, cp, tp = arguments.needed(SEQUENCE), arguments.cp_flag, arguments.cp, arguments.tp
    if arguments.is_deepspeed and cp > 1 and tp * arguments.pp > 1:
        cause = "DeepSpeed's sequence parallelism cannot be combined with tensor or pipeline parallelism."
        alone = tuple((split, 1) for split in (TP, PP) if arguments.number(split, 1) > 1)
        yield error(flag, cause, setting(flag, 1), (alone,), fix="Use one kind.")
    if length % (unit := cp if arguments.is_deepspeed or cp == 1 else 2 * cp):
        subject, others = f"--{flag} {cp}", to_divisors(flag, cp, length)
    elif (
        arguments.has(SEQUENCE_PARALLEL)
        and not arguments.fork.pads_sequences
        and not arguments.has("decoder-seq-length")
        and length % (unit := tp * cp)
    ):
        subject, others = f"--{SEQUENCE_PARALLEL}", dropping(SEQUENCE_PARALLEL)
    else:
        return
    cause = f"{subject} splits the sequence into {unit} parts, but its length is {length}."
    lengths = setting(SEQUENCE, *multiples(unit, length))
    yield error(SEQUENCE, cause, lengths, others, fix=f"Use a multiple of {unit}.")


def _positions(arguments: Arguments) -> Iterator[Finding]:
    length = max(arguments.needed(SEQUENCE, "encoder-seq-length"), arguments.number("decoder-seq-length"))
    if length > (limit := arguments.needed(_POSITIONS)):
        cause = f"The sequence length, {length}, exceeds --{_POSITIONS}, {limit}."
        yield error(SEQUENCE, cause, setting(_POSITIONS, length), fix=f"Raise --{_POSITIONS}.")


def _communication_types(arguments: Arguments) -> Iterator[Finding]:
    flag = "cp-comm-type"
    kinds = arguments.words(flag) or ()
    if arguments.cp > 1 and len(kinds) not in (0, 1, layers := arguments.needed(LAYERS)):
        cause = f"--{flag} lists {len(kinds)} types for {layers} layers."
        yield error(flag, cause, setting(flag, kinds[0]), fix="Give one type, or one for each layer.")


def _head_size(arguments: Arguments) -> Iterator[Finding]:
    heads = arguments.needed(HEADS)
    if not arguments.has("kv-channels") and (hidden := arguments.needed(HIDDEN)) % heads:
        cause = f"{heads} heads do not divide the hidden size, {hidden}."
        yield error(HEADS, cause, to_divisors(HEADS, heads, hidden), fix="Change one, or give --kv-channels.")
    if heads % (groups := arguments.query_groups):
        flag = "num-key-value-heads" if arguments.is_deepspeed else "num-query-groups"
        cause = f"{groups} query groups do not divide the {heads} heads."
        yield error(HEADS, cause, to_divisors(flag, groups, heads), fix="Change one.")


def _lists_by_layer(arguments: Arguments) -> Iterator[Finding]:
    layers = arguments.needed(LAYERS)
    for flag in ("no-rope-freq", "moe-layer-freq", "linear-attention-freq"):
        text = "".join(arguments.values.get(flag) or ())
        if flag == "no-rope-freq" and (interval := size_of(text)):
            yield from dividing(flag, interval, layers, "the layers")
        is_read = flag != "moe-layer-freq" or (arguments.has(EXPERTS) and not arguments.hybrid_pattern)
        if is_read and (entries := layer_list(text)) and len(entries) != layers:
            cause = f"--{flag} lists {len(entries)} layers, but --{LAYERS} is {layers}."
            yield error(flag, cause, fix="Give it one entry for each layer.")


LAYOUT_RULES = (
    *(_heads, _mlp_width, _vocabulary, _mamba, _linear_attention),
    *(_sequence, _positions, _communication_types),
)
MODEL_RULES = (_head_size, _lists_by_layer)

"""Sizes that no model has."""

from collections.abc import Iterator

from dsbatch.job_files.findings import Finding
from dsbatch.job_files.megatron.arguments import (
    EXPERTS,
    HEADS,
    HIDDEN,
    LAYERS,
    MTP_LAYERS,
    NUMBERS,
    Arguments,
)
from dsbatch.job_files.syntax.values import size_of

_LARGEST = {
    **dict.fromkeys((LAYERS, "encoder-num-layers", "decoder-num-layers", MTP_LAYERS, HEADS), 100_000),
    **dict.fromkeys((EXPERTS, "num-classes", HIDDEN, "ffn-hidden-size", "moe-ffn-hidden-size"), 10_000_000),
    **dict.fromkeys(("vocab-size", "padded-vocab-size"), 100_000_000),
}


def impossible_sizes(arguments: Arguments) -> Iterator[Finding]:
    for flag, largest in _LARGEST.items():
        word = next(iter(arguments.values.get(flag) or ()), "")
        if flag in NUMBERS and not size_of(word):
            continue  # `advice` reports a word that is not a size at all.
        if word == "-1" and "load" in arguments.values:
            continue  # The checkpoint supplies the value.
        if word not in ("", "0") and not 0 < (size_of(word) or 0) <= largest:
            cause = f'--{flag} is "{word[:40]}", which no model has.'
            yield Finding("error", (flag,), cause, f"Give a positive whole number up to {largest:,}.")

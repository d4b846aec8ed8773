"""Rules on activation recomputation in megatron-core."""

import math
from collections.abc import Iterator
from contextlib import suppress

from dsbatch.job_files.findings import Finding, error
from dsbatch.job_files.megatron.arguments import (
    COUNTED_ENDS,
    END_LAYERS,
    GRANULARITY,
    LAYERS,
    LAYERS_PER_VIRTUAL,
    LAYOUT,
    MTP_LAYERS,
    SEQUENCE_PARALLEL,
    Arguments,
)
from dsbatch.job_files.megatron.pipeline_layout import LayoutError, parse_layout
from dsbatch.job_files.megatron.rules.proposals import dropping, to_divisors
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.values import UnknownError

_METHOD, _GROUP = "recompute-method", "recompute-num-layers"
_DISTRIBUTED = "distribute-saved-activations"


def _granularity(arguments: Arguments) -> str:
    """Empty for Megatron-DeepSpeed and the legacy models, which recompute by other code."""
    if arguments.is_deepspeed or arguments.has("use-legacy-models"):
        return ""
    return "selective" if arguments.has("recompute-activations") else arguments.word(GRANULARITY)


def _chunk_sizes(arguments: Arguments) -> set[int]:
    """The layer counts of the model chunks, as far as they are known. Empty if the split is not valid."""
    if arguments.has(LAYOUT):
        with suppress(LayoutError):
            return {segment.decoder for segment in parse_layout(arguments.layout).segments}
        return set()
    if ends := [size for size in map(arguments.number, END_LAYERS) if size]:
        sizes, virtual = [float(size) for size in ends], arguments.virtual_stages
        with suppress(UnknownError, ZeroDivisionError):
            sizes.append((arguments.needed(LAYERS) - sum(ends)) / (arguments.pp - len(ends)))
        sizes = [size / virtual for size in sizes]
    else:
        count = arguments.number(LAYERS_PER_VIRTUAL) or (
            arguments.layers_to_partition / arguments.pp / arguments.virtual_stages
        )
        chunks = 3 if arguments.has(LAYERS_PER_VIRTUAL) else min(3, arguments.pp * arguments.virtual_stages)
        sizes = [count] * chunks
        for index, flag in zip((0, -1), COUNTED_ENDS, strict=True):
            sizes[index] -= arguments.has(flag)
    return {*map(int, sizes)} if all(size >= 0 and size == int(size) for size in sizes) else set()


def _uniform_groups(arguments: Arguments) -> Iterator[Finding]:
    if _granularity(arguments) != "full" or arguments.word(_METHOD) != "uniform" or arguments.hybrid_pattern:
        return
    if (group := arguments.needed(_GROUP)) == 1:
        return
    if arguments.mtp_layers:
        cause = f"With --{MTP_LAYERS}, uniform recomputation works only in groups of one layer, not {group}."
        yield error(_GROUP, cause, setting(_GROUP, 1), fix="Use 1.")
        return
    sizes = _chunk_sizes(arguments)
    for size in sorted(size for size in sizes if size % group)[:1]:
        stage = "a virtual stage" if arguments.virtual_stages > 1 else "a stage"
        cause = (
            f"Uniform recomputation in groups of {group} layers does not divide {stage}'s layers, {size}, "
            "so megatron-core 0.16 indexes past the last layer."
        )
        yield error(_GROUP, cause, to_divisors(_GROUP, group, math.gcd(*sizes)), fix=f"Change --{_GROUP}.")


def _saved_activations(arguments: Arguments) -> Iterator[Finding]:
    is_split = arguments.has(SEQUENCE_PARALLEL) and arguments.tp > 1
    if is_split and arguments.has(_DISTRIBUTED) and _granularity(arguments):
        cause = f"--{_DISTRIBUTED} does not work with --{SEQUENCE_PARALLEL}."
        yield error(_DISTRIBUTED, cause, dropping(_DISTRIBUTED), fix="Drop it.")


def _nothing_to_distribute(arguments: Arguments) -> Iterator[Finding]:
    is_megatron_lm = not (arguments.is_deepspeed or arguments.has("use-legacy-models"))
    if is_megatron_lm and arguments.has(_DISTRIBUTED) and _granularity(arguments) != "full":
        cause = f"--{_DISTRIBUTED} needs --{GRANULARITY} full."
        yield error(_DISTRIBUTED, cause, dropping(_DISTRIBUTED), fix="Drop it.")


def _settings(arguments: Arguments) -> Iterator[Finding]:
    granularity, usual = _granularity(arguments), (_METHOD, _GROUP)
    given = [*filter(arguments.has, usual)]
    if granularity == "full" and (missing := [flag for flag in usual if flag not in given]):
        cause = f"Full recomputation needs {' and '.join(f'--{flag}' for flag in missing)}."
        offer = tuple((flag, "uniform" if flag == _METHOD else 1) for flag in missing)
        yield error(GRANULARITY, cause, (offer,), fix="Give both the method and the number of layers.")
    elif granularity == "selective" and given:
        cause = f"Selective recomputation takes no {' or '.join(f'--{flag}' for flag in given)}."
        yield error(
            given[0], cause, dropping(*given), setting(GRANULARITY, "full"), fix="Use full recomputation."
        )


LAYOUT_RULES = (_uniform_groups, _saved_activations)
MODEL_RULES = (_settings, _nothing_to_distribute)

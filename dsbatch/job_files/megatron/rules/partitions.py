"""Ways to split a number of layers that the pipeline size does not divide."""

from contextlib import suppress
from itertools import groupby

from dsbatch.job_files.findings import Offer, Setting
from dsbatch.job_files.megatron.arguments import (
    COUNTED_ENDS,
    END_LAYERS,
    LAYERS,
    LAYERS_PER_VIRTUAL,
    LAYOUT,
    VIRTUAL_STAGES,
    Arguments,
)
from dsbatch.job_files.megatron.pipeline_layout import LayoutError, parse_layout
from dsbatch.job_files.megatron.rules.proposals import Offers, multiples
from dsbatch.job_files.offers import setting
from dsbatch.job_files.syntax.values import UnknownError

_MAX_SEGMENTS = 2000


def uneven_ends(arguments: Arguments) -> Offers:
    """Layer counts for the end stages. Lighter ends come first, as they also hold the embedding and the loss.

    30 layers on 4 stages:    8 8 8 6    7 8 8 7    7 7 7 9
    """
    with suppress(UnknownError):
        layers, pp, virtual = arguments.needed(LAYERS), arguments.pp, arguments.number(VIRTUAL_STAGES, 1)
        units = layers // virtual
        splits = []
        for middle in (-(-units // pp), units // pp) if pp > 1 else ():
            both = units - middle * (pp - 2)
            splits += [(middle, middle, both - middle), (both - both // 2, middle, both // 2)]
        usable = [split for split in dict.fromkeys(splits) if min(split) > 0]
        usable.sort(key=lambda split: (max(split), 2 * min(split) < max(split)))
        return tuple(_with_ends(arguments, *(count * virtual for count in split)) for split in usable[:2])
    return ()


def _with_ends(arguments: Arguments, first: int, middle: int, last: int) -> Offer:
    wanted: dict[str, Setting] = {END_LAYERS[0]: first != middle and first, END_LAYERS[1]: last}
    wanted |= dict.fromkeys((*COUNTED_ENDS, LAYERS_PER_VIRTUAL), False)
    return tuple(
        (flag, value)
        for flag, value in wanted.items()
        if (arguments.word(flag) != str(value) if value else arguments.has(flag))
    )


def even_layouts(arguments: Arguments) -> Offers:
    """Layout strings with about as many segments as the script's, and the layers spread evenly over them."""
    with suppress(UnknownError, LayoutError):
        is_known = arguments.values.get(LAYERS) is not None
        layers = arguments.number(LAYERS) if is_known else parse_layout(arguments.layout).total.decoder
        counts = multiples(arguments.pp, arguments.segments)[:2] if arguments.has(LAYOUT) else []
        counts = counts if arguments.segments % arguments.pp else counts[:1]
        texts = (_layout(layers, count, arguments.mtp_layers) for count in counts if count <= _MAX_SEGMENTS)
        return setting(LAYOUT, *texts)
    return ()


def _layout(layers: int, count: int, mtp_layers: int) -> str:
    """
    >>> _layout(61, 16, 1)
    'Et*3|(t*4|)*13t*3|t*3mL'
    """
    size, extra = divmod(layers, count)
    longer = {*[*range(1, count - 1), 0][:extra]}
    segments = [_run("t", size + (index in longer)) for index in range(count)]
    runs = [(f"{segment}|", len([*run])) for segment, run in groupby(segments[1:-1])]
    middle = "".join(text * times if times < 3 else f"({text})*{times}" for text, times in runs)
    first = f"{segments[0]}|" if count > 1 else ""
    return f"E{first}{middle}{segments[-1]}{_run('m', mtp_layers)}L"


def _run(symbol: str, count: int) -> str:
    return symbol * count if count < 3 else f"{symbol}*{count}"

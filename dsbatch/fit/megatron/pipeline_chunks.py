"""The model chunks of each pipeline rank in Megatron, and how many of their activations are alive at once."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from dsbatch.job_files.megatron.arguments import END_LAYERS, LAYERS, LAYOUT, Arguments
from dsbatch.job_files.megatron.pipeline_layout import LayoutError, Segment, parse_layout
from dsbatch.job_files.syntax.values import UnknownError

_GROUPS_TO_STEADY_STATE = 3
"""The warm-up takes under two groups of micro-batches, and each later group repeats the one before it."""


@dataclass(frozen=True)
class Chunk:
    """One virtual stage of one rank."""

    segment: Segment
    first_layer: int


def chunks_by_rank(arguments: Arguments) -> list[list[Chunk]]:
    """Each rank's chunks, by virtual stage. Raises `UnknownError` if the layout string does not apply."""
    ranks, layers = arguments.pp, arguments.needed(LAYERS)
    try:
        segments = parse_layout(arguments.layout).segments if arguments.has(LAYOUT) else _segments(arguments)
    except LayoutError as error:
        raise UnknownError(LAYOUT) from error
    if len(segments) % ranks:
        raise UnknownError(LAYOUT)
    starts = accumulate((each.decoder for each in segments), initial=0)
    chunks = [
        Chunk(each, max(0, min(start, layers - each.decoder)))
        for each, start in zip(segments, starts, strict=False)
    ]
    return [chunks[rank::ranks] for rank in range(ranks)]


def peak_in_flight(amounts: Sequence[float], rank: int, ranks: int, accumulation: int, group: int) -> float:
    """The most that a rank holds under 1F1B, if a micro-batch leaves `amounts[i]` in its virtual stage `i`.

    The interleaved schedule takes `group` micro-batches through each chunk in turn, and its backward passes
    take the chunks in reverse. After the warm-up, each forward pass is followed by one backward pass:

        forward   0 0 1 1 0 0 1 1      rank 1 of 2, with two chunks and groups of two
        backward      1 1 0 0 1 1 0 0
    """
    if len(amounts) == 1:
        return amounts[0] * min(ranks - rank, accumulation)
    groups = [group] * min(accumulation // group, _GROUPS_TO_STEADY_STATE) + [accumulation % group]
    lengths = [size for size in groups if size for _ in amounts]
    ends = [*accumulate(lengths, initial=0)]
    ahead = min(2 * (ranks - rank - 1) + (len(amounts) - 1) * group + 1, ends[-1])
    forward, backward = ([*order] * len(groups) for order in (amounts, reversed(amounts)))
    added, freed = (
        [*accumulate((size * each for size, each in zip(lengths, order, strict=False)), initial=0.0)]
        for order in (forward, backward)
    )

    def total(passes: int, order: list[float], sums: list[float]) -> float:
        run = min(bisect_right(ends, passes), len(lengths)) - 1
        return sums[run] + (passes - ends[run]) * order[run]

    # The amount held changes at a constant rate until either kind of pass moves to another chunk.
    turns = {done for end in ends for done in (end, end - ahead) if 0 <= done <= ends[-1] - ahead}
    return max(total(done + ahead, forward, added) - total(done, backward, freed) for done in turns)


def _segments(arguments: Arguments) -> list[Segment]:
    """The segments of a job that has no layout string."""
    ranks, virtual = arguments.pp, arguments.virtual_stages
    first, last = map(arguments.number, END_LAYERS)
    if first or last:
        middle = math.ceil(
            (arguments.needed(LAYERS) - first - last) / max(1, ranks - bool(first) - bool(last))
        )
        counts = [middle] * ranks
        counts[0] = first or middle
        counts[-1] = last or counts[-1]
    elif ranks > 1 and arguments.has("standalone-embedding-stage"):
        counts = [0, *[math.ceil(arguments.needed(LAYERS) / (ranks - 1))] * (ranks - 1)]
    else:
        counts = [math.ceil(arguments.layers_to_partition / ranks)] * ranks
    counts = [math.ceil(count / virtual) for count in counts] * virtual
    if not first and not last:
        counts[0] -= arguments.has("account-for-embedding-in-pipeline-split")
        counts[-1] -= arguments.has("account-for-loss-in-pipeline-split")
    segments = [Segment(decoder=count) for count in counts]
    segments[0] = replace(segments[0], embedding=1)
    segments[-1] = replace(segments[-1], mtp=arguments.mtp_layers, loss=1)
    return segments

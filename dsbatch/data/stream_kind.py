"""Whether the data-parallel ranks read one stream or a shard each, judged by their first samples."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from dsbatch.errors import SettingError

COMPARED_SAMPLES = 1024
STREAM_KINDS = ("sharded", "shared")
SAY_WHICH = (
    'Give attach stream="sharded" if each rank reads other samples, or stream="shared" if all ranks read '
    "the same ones. A shared stream must not seed its shuffling by the rank."
)
_CHANCE_LENGTH = 32
"""In shards of up to that many samples, the labels may be the same by chance."""
_CHANCE_FACTOR = 3
_CHANCE_SAMPLES = 2
"""Shards may share a few samples, and several times as many as repeat within one of them."""


class StreamStart(NamedTuple):
    """What one rank has read, with the global random generators seeded as on all other ranks."""

    checksums: list[int]
    """By sample."""
    has_ended: bool
    random_states: dict[str, int]
    """For each global generator that the stream drew from, a checksum of this rank's own state."""
    varying_parts: frozenset[int] = frozenset()
    """For each part of a sample that is not constant, such as the label, a checksum of all its values."""


def check_stream_kind(kind: str | None) -> None:
    if kind is not None and kind not in STREAM_KINDS:
        raise SettingError(f'stream is {kind!r}. Give "sharded" or "shared", or leave it out.')


def is_shared(starts: Sequence[StreamStart]) -> bool:
    """`starts` is by data-parallel rank. It raises where they leave the answer open."""
    first = starts[0]
    if all(start.checksums == first.checksums for start in starts):
        if len(set(first.checksums)) == 1 and not first.has_ended:
            raise _unsure("its first samples are all alike")
        if any(start.random_states != first.random_states for start in starts):
            raise _unsure("it draws from a global random generator, whose state differs between the ranks")
        return True
    if any(_overlap(first, other) for other in starts[1:]) or (starts[2:] and _overlap(*starts[-2:])):
        if len({tuple(start.checksums[: _CHANCE_SAMPLES + 1]) for start in starts}) == 1:
            raise _unsure("they began with the same samples, and now read different ones")
        raise _unsure("they have read some of the same samples")
    if len(first.checksums) > _CHANCE_LENGTH and all(
        first.varying_parts & each.varying_parts for each in starts
    ):
        raise _unsure("a part of their samples, such as the label, is the same in the same order")
    if not any(start.has_ended or len(start.checksums) >= COMPARED_SAMPLES for start in starts):
        raise _unsure("its samples are too large to compare enough of them")
    return False


def _overlap(one: StreamStart, other: StreamStart) -> bool:
    """True if two ranks have more samples in common than duplicates in the data would explain."""
    counts = Counter(one.checksums), Counter(other.checksums)
    common = len(counts[0].keys() & counts[1].keys())
    if common and counts[0] == counts[1]:
        return True
    if one.has_ended and other.has_ended:  # The whole streams are known.
        only_one_has = len(counts[0].keys() ^ counts[1].keys())
        if only_one_has > common:
            return False
    repeated = max(sum(count > 1 for count in by_sample.values()) for by_sample in counts)
    return common > _CHANCE_FACTOR * repeated + _CHANCE_SAMPLES


def _unsure(cause: str) -> SettingError:
    return SettingError(
        f"dsbatch cannot tell whether the ranks read the same stream, as {cause}. {SAY_WHICH}"
    )

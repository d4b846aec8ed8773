"""The collectives of regrouping: all ranks learn the step's lengths, and get the samples that they run."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from dsbatch.batch import MAX_SIZE
from dsbatch.data.packing import packed, unpacked
from dsbatch.device.collectives import RankGroup
from dsbatch.errors import SettingError
from dsbatch.policy.regrouping import Grouping

_NO_PICKLE = b"\0"


def gather_lengths(
    ranks: RankGroup, own: Sequence[Any], counts: Sequence[int], senders: np.ndarray | slice = slice(None)
) -> np.ndarray:
    """The lengths of the step's samples, from the `senders`, which have `counts` of them."""
    rows = ranks.gather_array([*map(as_length, own), *[0] * (max(counts) - len(own))])
    lengths = rows[:, senders].T[np.arange(max(counts)) < np.array(counts)[:, None]]
    if not ((lengths >= 0) & (lengths <= MAX_SIZE)).all():
        raise SettingError("length_fn must take one sample, and return its length as a number from 0 up.")
    return np.asarray(np.ceil(lengths), np.int64)


def as_length(value: Any) -> float:
    """-1 if `value` is not a number."""
    is_number = isinstance(value, Real) or getattr(value, "ndim", None) == 0
    return float(value) if is_number else -1


def exchange(replicas: RankGroup, own: dict[int, Any], grouping: Grouping) -> dict[int, Any] | None:
    """The samples that this rank has loaded and those that it runs, by their position in the step.

    It is None on at least one rank if a sample cannot be pickled or unpickled.
    """
    if replicas.size == 1:
        return own
    owners = grouping.owners()
    outgoing: list[list[tuple[int, Any]]] = [[] for _ in range(replicas.size)]
    for position, sample in own.items():
        outgoing[owners[position]].append((position, sample))
    # The shortest sample is the placeholder of a rank with an empty slot.
    for shortest in own.keys() & (grouping.stand_ins or [int(grouping.order[-1])]):
        for rank in grouping.ranks_with_placeholders():
            outgoing[rank].append((shortest, own[shortest]))
    outgoing[replicas.rank] = []
    try:
        messages = list(map(packed, outgoing))
    except Exception:  # A sample's own `__reduce__` may raise anything.
        messages = [_NO_PICKLE] * replicas.size
    incoming = replicas.exchange(messages)
    try:
        return own | {position: sample for message in incoming for position, sample in unpacked(message)}
    except Exception:
        return None

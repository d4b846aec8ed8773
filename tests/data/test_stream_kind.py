import random

import pytest

from dsbatch.data.stream_kind import StreamStart, is_shared
from dsbatch.errors import SettingError


def starts(*streams, has_ended=False, states=({}, {})):
    return [
        StreamStart(list(stream), has_ended, state) for stream, state in zip(streams, states, strict=True)
    ]


def drawn(population, seed):
    return random.Random(seed).sample(range(population), 1024)


def with_duplicates(seed):
    return random.Random(seed).choices(range(5000), k=1024)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (starts(range(64), range(64)), True),
        (starts([0] * 40 + [1], [0] * 40 + [1]), True),
        (starts(range(9), range(9), states=[{"torch": 1}] * 2), True),
        (starts(range(0, 2048, 2), range(1, 2048, 2)), False),
        (starts([0, 1, 2, 3, *range(10, 30)], [0, 1, 2, 3, *range(30, 50)], has_ended=True), False),
        (starts(with_duplicates(0), with_duplicates(1)), False),
        (starts(range(5), [], has_ended=True), False),
    ],
)
def test_streams_that_are_clear(found, expected):
    assert is_shared(found) == expected


@pytest.mark.parametrize(
    "found",
    [
        starts([7] * 1024, [7] * 1024),
        starts(range(64), range(64), states=[{"python": 1}, {"python": 2}]),
        starts([0, 0, 1, 1, 2], [2, 1, 0, 1, 0], has_ended=True),
        starts(drawn(100_000, 0), drawn(100_000, 1)),
        starts(range(100), range(100, 200)),
        [StreamStart(drawn(10**9, rank), False, {}, frozenset({rank, 7})) for rank in range(2)],
    ],
    ids=["all alike", "global shuffle", "other orders", "a long one", "large samples", "the same labels"],
)
def test_streams_that_are_not_clear_are_refused(found):
    with pytest.raises(SettingError, match='stream="sharded"'):
        is_shared(found)

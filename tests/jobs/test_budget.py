import pytest

from dsbatch.jobs.budget import Budget


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("1.5GiB", 3 * 2**29),
        ("900MB", 9 * 10**8),
        (" 2 gb", 2 * 10**9),
        (4096, 4096),
        (1e10, 10**10),
        ("90%", 900),
    ],
)
def test_amounts(value, expected):
    assert Budget.parse(value).at(0, device_bytes=1000) == expected


def test_a_schedule_changes_at_its_steps():
    budget = Budget.parse([[5, "50%"], [40, 100]])
    assert [budget.at(step, 1000) for step in (0, 5, 39, 40, 99)] == [1000, 500, 500, 100, 100]


@pytest.mark.parametrize(
    "value",
    ["", "2G", "lots", "0%", "101%", "-1GiB", 0, 0.9, True, [], [0, "1GiB"], [[4, 1], [4, 2]], [[-1, 1]]],
)
def test_what_is_not_a_budget(value):
    with pytest.raises(ValueError, match="memory budget"):
        Budget.parse(value)

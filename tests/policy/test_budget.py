import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import job_for, read_job
from dsbatch.policy.budget import Budget
from dsbatch.units import parse_bytes


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("1.5GiB", 3 * 2**29),
        ("900MB", 9 * 10**8),
        (" 2 gb", 2 * 10**9),
        (2**20, 2**20),
        (1e10, 10**10),
        ("90%", 900),
    ],
)
def test_amounts(value, expected):
    assert Budget.parse(value).at(0, device_bytes=1000) == expected


def test_a_schedule_changes_at_its_steps():
    budget = Budget.parse([[5, "50%"], [40, "100B"]])
    assert [budget.at(step, 1000) for step in (0, 5, 39, 40, 99)] == [1000, 500, 500, 100, 100]


@pytest.mark.parametrize(
    "value",
    [
        "",
        "2G",
        "lots",
        "0%",
        "101%",
        "-1GiB",
        0,
        0.9,
        True,
        [],
        [0, "1GiB"],
        [[4, "1GB"], [4, "2GB"]],
        [[-1, "1GB"]],
    ],
)
def test_what_is_not_a_budget(value):
    with pytest.raises(ValueError, match="memory budget"):
        Budget.parse(value)


@pytest.mark.parametrize(
    ("value", "fix"),
    [
        (70, '"70GiB" for a size, or "70%"'),
        ("70", '"70GiB" for a size, or "70%"'),
        ("1.5", '"1.5GiB"'),
        (0.9, '"0.9GiB" for a size, or "90%"'),
        (81920, '"81920MiB"'),
        ([[0, "2GiB"], [40, 70.0]], '"70GiB"'),
        (["2GiB", 70], '"70GiB"'),
    ],
)
def test_a_small_number_needs_its_unit(value, fix):
    with pytest.raises(ValueError, match=f"has no unit. Write {fix}"):
        Budget.parse(value)


def test_a_flag_takes_a_bare_number_only_if_it_is_plausible_in_bytes():
    assert [parse_bytes(text) for text in ("70", "81920", "1048576")] == [None, None, 2**20]


def test_each_rank_can_have_its_own_budget_or_schedule():
    budget = Budget.parse([[[0, "50%"], [4, "100B"]], "2GiB", 2**30])
    assert [budget.at(4, 1000, rank) for rank in range(3)] == [100, 2**31, 2**30]
    assert budget.at(3, 1000) == 500
    budget.check_world_size(3)
    with pytest.raises(ValueError, match="3 entries for 2 ranks"):
        budget.check_world_size(2)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ('dsbatch.monitor.memory_budget=["1GiB","2GiB","3GiB"]', "3 entries for 2 ranks"),
        ("dsbatch.monitor.memory_budget=70", "70 has no unit"),
        ("dsbatch.num_classes=1e9", "num_classes is 1000000000"),
        ("scheduler.type=WarmupLr", 'Did you mean "WarmupLR"'),
        ("dsbatch.length=builtins:len", "move_cuts does not work with dsbatch.length"),
        ("optimizer.type=Adagrad", "move_cuts does not work with the optimizer Adagrad"),
    ],
)
def test_a_job_is_refused_before_it_is_launched(change, cause):
    with pytest.raises(DsbatchError, match=cause):
        job_for(read_job("resnet18-mnist", ["dsbatch.monitor.move_cuts=true", change]), 2)

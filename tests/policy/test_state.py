"""What the policy does after an OOM error, under pressure, and with fragments."""

import pytest

from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.state import Budgets, PolicyState, SizeLimits
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.units import GIB, MIB
from tests.policy.simulation import simulate


def peak(size):
    return (100 + 10 * size) * MIB


def started(size=8, **limits):
    model = RankMemoryModel(32, 1, 10 * MIB, 0, 100 * MIB, {size: peak(size)})
    return PolicyState.start(32, size, SizeLimits(**limits)).observe_first([model])


def run(count, fails, budget=lambda _: GIB, **limits):
    """Larger is faster. Returns each step's micro-batch, and the steps that had to be replayed."""
    replayed = []

    def take_step(step, per_rank, size):
        if fails(step, size):
            replayed.append(step)
            return 0
        return per_rank / size, [peak(size)]

    states = simulate(started(**limits), range(count), lambda step: [budget(step)], take_step)
    return [state.current.micro_batch for state in states], replayed


def test_a_size_that_ran_out_of_memory_is_banned_for_50_steps_and_then_comes_back():
    sizes, replayed = run(90, lambda step, size: step == 20 and size == 32)
    assert replayed == [20] and sizes[19] == 32
    assert max(sizes[20:70]) == 16 and sizes[70:] == [32] * 20


def test_each_further_failure_makes_the_ban_four_times_as_long():
    replayed = run(1200, lambda step, size: step >= 20 and size == 32)[1]
    assert replayed == [20, 20 + 50, 70 + 200, 270 + 800]


def test_several_failures_in_one_step_count_as_one():
    sizes, replayed = run(80, lambda step, size: step == 20 and size > 4)
    assert replayed == [20] * 3 and max(sizes[20:70]) == 4 and sizes[-1] == 32


def test_the_ban_ends_when_the_failed_ranks_budget_grows():
    sizes, _ = run(40, lambda step, size: step == 20 and size == 32, lambda step: GIB * (1 + (step >= 30)))
    assert max(sizes[20:30]) == 16 and sizes[30:] == [32] * 10


def test_a_failure_at_the_smallest_size_ends_the_job():
    with pytest.raises(
        OutOfBudgetError, match=r"Rank 0 runs out of memory in step 3 even at the smallest.*, 2"
    ):
        run(9, lambda step, size: step == 3, minimum=2)


def test_it_keeps_to_the_limits():
    assert set(run(40, lambda *_: False, multiple_of=4, accumulation_multiple_of=2)[0]) <= {4, 8, 16}
    assert run(40, lambda *_: False, maximum=9)[0][-1] == 8


def test_another_process_that_leaves_too_little_makes_it_shrink_and_not_stop():
    state = started().decide(1, Budgets([GIB], [50 * MIB]))
    assert (state.current.micro_batch, state.change["reason"]) == (1, "memory")
    with pytest.raises(OutOfBudgetError):
        started().decide(1, Budgets([50 * MIB], [50 * MIB]))


def test_what_the_process_has_gained_is_read_before_a_move_and_can_prevent_it():
    model = RankMemoryModel(32, 1, 10 * MIB, 0, 100 * MIB, {8: peak(8), 16: peak(16)})
    state, budgets = PolicyState.start(32, 8, SizeLimits(8, 16)).observe_first([model]), Budgets([GIB], [GIB])
    for step in (1, 2):
        state = state.observe(step, 1.0, [MemoryUsage(peak(8))], budgets, is_cache_fresh=False)
    for held, expected in ((100 * MIB, 16), (900 * MIB, 8)):
        assert state.decide(3, budgets, lambda held=held: [MemoryUsage(held)]).current.micro_batch == expected


@pytest.mark.parametrize("is_cache_fresh", [False, True])
def test_fragments_over_the_budget_are_believed_only_from_a_fresh_cache(is_cache_fresh):
    budgets, reading = Budgets([GIB], [GIB]), MemoryUsage(peak(8) + 2 * GIB, 2 * GIB)
    state = started().observe(1, 1.0, [reading], budgets, is_cache_fresh)
    assert (state.remeasure_after == 1) != is_cache_fresh
    assert state.current.ranks[0].peaks[8] == (reading.total_bytes if is_cache_fresh else peak(8))


@pytest.mark.parametrize(
    ("has_holes", "peak_at_8", "last_size"),
    [(True, 797, 16), (True, 925, 16), (True, 954, 16), (True, 960, 4), (False, 925, 4)],
)
def test_heap_holes_within_the_budget_do_not_bar_a_larger_size_that_was_measured(
    has_holes, peak_at_8, last_size
):
    """The peaks are those of a CPU job in which holes took micro-batch 8 from 797 to 925 MiB."""
    peaks = {size: (733 + 8 * size) * MIB for size in (1, 2, 4, 16, 32)}
    peaks |= {8: peak_at_8 * MIB, 64: 1117 * MIB}
    measured = {size: peaks[size] for size in (1, 8, 16, 64)}
    model = RankMemoryModel(64, 2, 2 * MIB, 0, 732 * MIB, measured, has_holes=has_holes)
    states = simulate(
        PolicyState.start(64, 64, SizeLimits()).observe_first([model]),
        range(30),
        lambda step: [2 * GIB if step < 10 else 955 * MIB],
        lambda step, per_rank, size: (per_rank / size, [peaks[size]]),
    )
    sizes = [state.current.micro_batch for state in states]
    assert (sizes[9], sizes[-1]) == (64, last_size)
    assert all(peaks[size] <= 955 * MIB for size in sizes[10:])

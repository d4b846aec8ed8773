"""Runs the real `PolicyState` against a job whose true times and peaks the tests know."""

from dsbatch.policy.state import Budgets
from dsbatch.records.memory_usage import MemoryUsage


def simulate(state, steps, budgets_at, take_step):
    """Yields the state that each step ran in.

    `take_step(step, per_rank, micro_batch)` returns the seconds and each rank's peak bytes, or the number of
    a rank that runs out of memory.
    """
    for step in steps:
        budgets = Budgets(budgets_at(step), budgets_at(step))
        before, state = state, state.decide(step, budgets)
        while isinstance(outcome := take_step(step, *sizes_of(state)), int):
            state = state.on_oom(step, outcome, outcome, budgets)
        if sizes_of(state) != sizes_of(before):
            assert state.change is not before.change and all(state.change.values())
        yield state
        seconds, peaks = outcome
        state = state.observe(step, seconds, list(map(MemoryUsage, peaks)), budgets, is_cache_fresh=False)


def sizes_of(state):
    return state.current.per_rank, state.current.micro_batch

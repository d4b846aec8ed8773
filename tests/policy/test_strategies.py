"""Each strategy against one simulated rank, whose memory and time follow the padded tokens."""

from dataclasses import replace

import numpy as np
import pytest

from dsbatch.batch import Sizes
from dsbatch.policy.by_samples import BySamples, StartingPoint
from dsbatch.policy.by_shapes import BatchShapes, ByShapes
from dsbatch.policy.by_tokens import ByTokens, SampleLengths
from dsbatch.policy.memory_model import RankMemoryModel
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.padding import Padding
from dsbatch.policy.rank_buckets import RankBuckets
from dsbatch.policy.shape_model import Load
from dsbatch.policy.state import Budgets, SizeLimits
from dsbatch.policy.step_figures import ShapeFigures, StepFigures
from dsbatch.records.memory_usage import MemoryUsage
from dsbatch.units import MIB

PER_RANK = 16
RESTING_BYTES = 100 * MIB
STRATEGIES = [BySamples, ByShapes, ByTokens]


class Rank:
    """A token takes 1 MiB. Each micro-batch takes a second, so the fewest are the fastest."""

    def __init__(self, kind, budget_mib, *, micro_batch=2, has_users_budget=True, can_pad=True):
        self.budgets = Budgets([budget_mib * MIB], [budget_mib * MIB])
        self.can_pad = can_pad
        self.step = 0
        sizes = Sizes(micro_batch, PER_RANK // micro_batch, 1)
        buckets = RankBuckets(np.zeros(1, int), np.array([2**40]))
        self.strategy = kind.start(
            StartingPoint(sizes, SizeLimits(), buckets, 1, self.budgets, has_users_budget)
        )

    def take(self, length, fails_above=np.inf):
        """One step of samples of that length. Returns its largest micro-batch."""
        self.strategy = self.strategy.decide(
            self.step, np.inf, self.budgets, lambda: [MemoryUsage(RESTING_BYTES)]
        )
        while self._load(length) > fails_above:
            self.strategy = self.strategy.on_oom(self.step, 0, 0, self.budgets)
        size = self.strategy.most_samples
        self.strategy = self.strategy.observe(self.step, self._figures(size, length), self.budgets)
        self.step += 1
        return size

    def _load(self, length):
        while True:
            sizes = self.strategy.sizes
            load = Load(sizes.micro_batch * length, length)
            shapes = BatchShapes(sizes, length, length, load, load, self.can_pad)
            if isinstance(self.strategy, ByTokens):
                shapes = SampleLengths(np.full(PER_RANK, length))
            self.strategy = self.strategy.after_loading(self.step, shapes, self.budgets)
            if self.strategy.sizes == sizes:
                return self.strategy.most_samples

    def _figures(self, size, length):
        peak = RESTING_BYTES + size * length * MIB
        shapes = ShapeFigures(np.array([peak]), np.array([RESTING_BYTES]), Padding())
        seconds = -(-PER_RANK // size)
        figures = StepFigures(
            1.0, seconds, np.array([peak]), [MemoryUsage(peak)], np.zeros((5, 1)), shapes=shapes
        )
        if self.strategy.policy.is_measured:
            return figures
        model = RankMemoryModel(PER_RANK, 1, length * MIB, 0, RESTING_BYTES, {size: peak})
        return replace(figures, first_models=[model])


@pytest.mark.parametrize("kind", STRATEGIES)
def test_it_grows_as_far_as_the_budget_allows(kind):
    rank = Rank(kind, budget_mib=230)
    sizes = [rank.take(10) for _ in range(40)]
    assert sizes[0] == 2 and sizes[-1] >= PER_RANK / 2
    assert RESTING_BYTES + max(sizes) * 10 * MIB <= 230 * MIB


@pytest.mark.parametrize("kind", STRATEGIES)
def test_a_size_that_ran_out_of_memory_is_banned_for_a_while(kind):
    rank = Rank(kind, budget_mib=1000, micro_batch=8)
    assert rank.take(10, fails_above=4) == 4
    sizes = [rank.take(10) for _ in range(110)]
    assert max(sizes[:49]) == 4 and max(sizes[49:]) > 4


@pytest.mark.parametrize("kind", STRATEGIES)
def test_an_oom_with_one_sample_ends_the_job(kind):
    with pytest.raises(OutOfBudgetError, match="runs out of memory in step 0"):
        Rank(kind, budget_mib=1000).take(10, fails_above=0)


@pytest.mark.parametrize("kind", [ByShapes, ByTokens])
def test_one_step_of_longer_samples_runs_smaller_and_the_next_does_not(kind):
    rank = Rank(kind, budget_mib=230)
    usual = [rank.take(10) for _ in range(40)][-1]
    assert rank.take(20) * 20 <= 130
    assert rank.take(10) == usual


def test_samples_of_different_shapes_that_cannot_be_padded_run_alone():
    rank = Rank(ByShapes, budget_mib=1000, can_pad=False)
    assert [rank.take(length) for length in (10, 11, 11, 11)] == [2, 1, 1, 1]


@pytest.mark.parametrize("has_users_budget", [False, True])
def test_only_the_users_own_budget_ends_a_job_that_cannot_meet_it(has_users_budget):
    rank = Rank(ByTokens, budget_mib=120, micro_batch=1, has_users_budget=has_users_budget)
    for _ in range(3):
        rank.take(50)
        assert "exceeded the memory budget" in rank.strategy.warning
    if has_users_budget:
        with pytest.raises(OutOfBudgetError, match='Give each rank "158MiB"'):
            rank.take(50)
    else:
        assert rank.take(50) == 1

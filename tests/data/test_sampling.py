import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.data.sampling import epoch_order, shard, shard_unevenly


def test_the_order_depends_on_seed_and_epoch():
    orders = [epoch_order(50, seed, epoch).tolist() for seed, epoch in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert orders[0] == orders[1]
    assert len({tuple(order) for order in orders}) == 3
    assert all(sorted(order) == list(range(50)) for order in orders)


@given(st.integers(1, 200), st.integers(1, 16), st.integers(1, 5))
def test_every_sample_is_in_one_shard_and_counts_equally(samples, micro_batch, ranks):
    by_rank = [shard(range(samples), micro_batch, ranks, rank) for rank in range(ranks)]
    assert len({len(micro_batches) for micro_batches in by_rank}) == 1
    micro_batches = [each for micro_batches in by_rank for each in micro_batches]
    real = [each for each in micro_batches if each.weight]
    assert sorted(index for each in real for index in each.indices) == list(range(samples))
    assert all(1 <= len(each.indices) <= micro_batch for each in micro_batches)
    assert max(len(each.indices) for each in real) - min(len(each.indices) for each in real) <= 1
    # The engine averages the micro-batches' mean losses.
    for per_sample in {each.weight / len(each.indices) for each in real}:
        assert per_sample / len(micro_batches) == pytest.approx(1 / samples)


@given(st.lists(st.integers(1, 6), min_size=1, max_size=40), st.integers(1, 3))
def test_an_uneven_shard_has_each_sample_once_in_a_micro_batch_that_it_fits(most_samples, ranks):
    by_rank = [shard_unevenly(np.array(most_samples), ranks, rank) for rank in range(ranks)]
    real = [batch.indices for own in by_rank for batch in own if batch.weight]
    assert len(set(map(len, by_rank))) == 1
    assert sorted(index for indices in real for index in indices) == list(range(len(most_samples)))
    assert all(len(indices) <= most_samples[index] for indices in real for index in indices)

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.data.sampling import epoch_order, shard


def test_the_order_depends_on_seed_and_epoch():
    orders = [epoch_order(50, seed, epoch).tolist() for seed, epoch in [(0, 0), (0, 0), (0, 1), (1, 0)]]
    assert orders[0] == orders[1]
    assert len({tuple(order) for order in orders}) == 3
    assert all(sorted(order) == list(range(50)) for order in orders)


@given(st.integers(1, 200), st.integers(1, 16), st.integers(1, 5))
def test_every_sample_is_dealt_once_and_counts_alike(samples, micro_batch, ranks):
    by_rank = [shard(range(samples), micro_batch, ranks, rank) for rank in range(ranks)]
    assert len({len(shares) for shares in by_rank}) == 1
    shares = [share for shares in by_rank for share in shares]
    real = [share for share in shares if share.weight]
    assert sorted(index for share in real for index in share.indices) == list(range(samples))
    assert all(1 <= len(share.indices) <= micro_batch for share in shares)
    assert max(len(share.indices) for share in real) - min(len(share.indices) for share in real) <= 1
    # The engine averages the micro-batches' mean losses.
    for share in real:
        assert share.weight / len(share.indices) / len(shares) == pytest.approx(1 / samples)

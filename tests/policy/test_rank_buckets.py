import numpy as np
import pytest

from dsbatch.policy.rank_buckets import RankBuckets
from dsbatch.units import GIB


def test_each_rank_of_a_small_job_has_its_own_bucket():
    buckets = RankBuckets(np.zeros(3, int), np.full(3, GIB))
    assert buckets.names == ["rank 0", "rank 1", "rank 2"]
    assert buckets.highest(np.array([5, 1, 3])) == [5, 1, 3]


@pytest.mark.parametrize("stages", [1, 4, 64])
def test_a_bucket_has_its_ranks_extremes_and_one_size_of_device(stages):
    random = np.random.default_rng(stages)
    devices, values = random.choice([40 * GIB, 80 * GIB], 4096), random.integers(GIB, size=(2, 4096))
    buckets = RankBuckets(np.arange(4096) * stages // 4096, devices)
    members = [np.equal(buckets.of_rank, number) for number in range(len(buckets.names))]
    assert len(members) == 2 * min(stages, 8) and buckets.lowest(devices) == buckets.highest(devices)
    assert buckets.highest(values) == [[row[each].max() for each in members] for row in values]
    assert buckets.lowest(values[0]) == [values[0][each].min() for each in members]

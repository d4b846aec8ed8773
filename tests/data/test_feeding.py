import random

import numpy as np
import pytest
import torch

from dsbatch.batch import Sizes
from dsbatch.data.feeding import Feeder, Place


class Augmented:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


def two_epochs(workers, micro_batches):
    feeder, place, rows = (
        Feeder(Augmented(), None, workers=workers, shuffle=True, seed=1, data_rank=0),
        Place(),
        [],
    )
    for number, size in enumerate(micro_batches):
        sizes = Sizes(size, 8 // size, 1)
        if number == 1:
            next(feeder.batches(place, sizes))  # A step that is dropped.
        rows += feeder.batches(place, sizes)
        place = feeder.after(place, sizes)
    assert place == Place(2, 0)
    return torch.cat(rows)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samples_augmentation_depends_on_neither_sizes_nor_workers(workers):
    before = torch.get_rng_state()
    rows = two_epochs(workers, [2, 2, 8, 1, 1, 4])
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(rows, two_epochs(0, [4] * 6))
    assert sorted(rows[:, 0].tolist()) == sorted(2 * list(range(21)))
    assert len(rows[:, 1].unique()) == 42

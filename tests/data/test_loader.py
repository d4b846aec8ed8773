import random

import numpy as np
import pytest
import torch
from torchvision.transforms import functional as transforms

from dsbatch.batch import Sizes
from dsbatch.data.images import Images, Raw
from dsbatch.data.loader import IndexedLoader
from dsbatch.data.order import EpochOrder
from dsbatch.data.workers import Workers


class Augmented:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()])


def two_epochs(workers, micro_batches):
    loader, rows = (
        IndexedLoader(Augmented(), None, EpochOrder(21, 1, shuffle=True), Workers(workers), data_rank=0),
        [],
    )
    for number, size in enumerate(micro_batches):
        if number == 1:
            next(loader.micro_batches(Sizes(4, 2, 1)).batches)  # A step that is dropped, and replayed.
        rows += loader.micro_batches(Sizes(size, 8 // size, 1)).batches
        loader.commit()
    assert (loader.epoch, loader.samples_done) == (2, 42)
    return torch.cat(rows)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samples_augmentation_depends_on_neither_sizes_nor_workers(workers):
    before = torch.get_rng_state()
    rows = two_epochs(workers, [2, 2, 8, 1, 1, 4])
    assert torch.equal(before, torch.get_rng_state())
    assert torch.equal(rows, two_epochs(0, [4] * 6))
    assert sorted(rows[:, 0].tolist()) == sorted(2 * list(range(21)))
    assert len(rows[:, 1].unique()) == 42


def test_the_crop_and_flip_are_torchvisions_and_survive_a_resize():
    pixels = np.random.RandomState(0).randint(256, size=(24, 3, 32, 32), dtype=np.uint8)
    images = Images(Raw(pixels, np.arange(24)), [0] * 3, [1] * 3, 32, augments=True)

    def epoch(number, workers, size):
        loader = IndexedLoader(
            images, None, EpochOrder(24, 1, shuffle=False), Workers(workers, 3, pins=True), data_rank=0
        )
        loader.load_state_dict(loader.state_dict() | {"epoch": number})
        return torch.cat([batch[0] for batch in loader.micro_batches(Sizes(size, 24 // size, 1)).batches])

    found, ways = epoch(0, 0, 24), set()
    assert torch.equal(found, epoch(0, 2, 3)) and not torch.equal(found, epoch(1, 0, 24))
    for index, made in enumerate(found):
        padded = transforms.pad(images[index][0], 4)
        crops = {
            (row, column): transforms.crop(padded, row, column, 32, 32)
            for row in range(9)
            for column in range(9)
        }
        [way] = [
            (*position, flips)
            for position, crop in crops.items()
            for flips in (False, True)
            if torch.equal(made, transforms.hflip(crop) if flips else crop)
        ]
        ways.add(way)
    assert len(ways) > 18 and {way[2] for way in ways} == {False, True}

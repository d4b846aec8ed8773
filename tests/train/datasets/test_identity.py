"""A resumed run must tell other data from its own, and must never take its own for other data."""

import json
import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from dsbatch.data.images import Images, Raw
from dsbatch.train.datasets.identity import describe_data, difference
from dsbatch.train.datasets.image_folder import read_image_folder


def tensors(seed, factor=1.0):
    values = torch.randn(100, 8, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(values * factor, values.argmax(1))


class Augmented:
    def __init__(self, dataset, draw):
        self.dataset, self.draw = dataset, draw

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        value, label = self.dataset[index]
        return {"value": value + self.draw(), "label": int(label)}


def images(seed, side=32):
    pixels = np.random.RandomState(seed).randint(0, 255, (20, 1, 28, 28), np.uint8)
    return Images(Raw(pixels, np.arange(20) % 3), [0.5], [0.5], side)


def compared(saved, now):
    return difference(json.loads(json.dumps(describe_data(saved))), describe_data(now))


@pytest.mark.parametrize(
    "make",
    [
        lambda _: tensors(0),
        lambda run: tensors(0, 1 + run * 1e-6),
        lambda _: Augmented(tensors(0), random.random),
        lambda run: Augmented(tensors(0), random.Random(run).random),
        lambda run: images(0, 32 + run * 8),
    ],
    ids=["equal", "other rounding", "global augmentation", "own augmentation", "another image size"],
)
def test_the_same_data_resumes(make):
    assert compared(make(0), make(1)) is None


@pytest.mark.parametrize(
    "make",
    [
        tensors,
        images,
        lambda run: Subset(tensors(0), range(run * 50, run * 50 + 50)),
        lambda run: TensorDataset(tensors(0).tensors[0], tensors(run).tensors[1]),
        lambda run: Augmented(tensors(run), random.Random(run).random),
        lambda run: Augmented(tensors(0, 1 + 50 * run), random.Random(run).random),
        lambda run: TensorDataset(tensors(0).tensors[0], (torch.arange(100) == 3) * run),
    ],
)
def test_other_data_of_the_same_length_does_not(make):
    assert compared(make(0), make(1)) == "other samples"


def test_an_image_folder_is_known_by_its_classes_and_files_wherever_it_is(tmp_path):
    def folder(name, classes, shade):
        for number, kind in enumerate(classes):
            (tmp_path / name / kind).mkdir(parents=True)
            Image.new("L", (4, 4), shade + number).save(tmp_path / name / kind / "1.png")
        return read_image_folder(tmp_path / name, 4, augments=True)[0]

    pets = folder("pets", ["cat", "dog"], 0)
    assert compared(pets, folder("moved", ["cat", "dog"], 0)) is None
    assert compared(pets, folder("others", ["cat", "dog"], 9)) == "other samples"
    assert compared(pets, folder("cars", ["bus", "van"], 0)).startswith("other classes (cat, dog,")

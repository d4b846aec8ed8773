"""Synthetic images that a model learns to classify within a few steps. They need no download and no extra."""

from functools import partial

import numpy as np

from dsbatch.data.images import Images, Raw
from dsbatch.train.datasets import cifar

_SAMPLES = 2048
_CLASSES = 10
_NOISE = 64


def _tinted_noise(side: int) -> tuple[Images, None]:
    """A training set in which each class has its own colour, and no test set."""
    random = np.random.RandomState(0)
    colours = random.randint(256 - _NOISE, size=(_CLASSES, 3, 1, 1), dtype=np.uint8)
    labels = random.randint(_CLASSES, size=_SAMPLES)
    noise = random.randint(_NOISE, size=(_SAMPLES, 3, 32, 32), dtype=np.uint8)
    return Images(Raw(colours[labels] + noise, labels), cifar.MEAN, cifar.DEVIATION, side), None


# A job does not pass its `image_size` to a dataset's factory, so each side has a factory of its own.
side_32 = partial(_tinted_noise, 32)
side_64 = partial(_tinted_noise, 64)
side_128 = partial(_tinted_noise, 128)


def dataset_name(side: int) -> str:
    """The value of a job's `dataset` for images of this side."""
    return f"{__name__}:side_{side}"

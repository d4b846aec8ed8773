"""Each ZeRO template starts for real, monitor and all, and computes the same thing."""

import math
from functools import cache

import pytest
import torchvision

from dsbatch.job_files.job import read_job
from dsbatch.job_files.syntax.reading import templates
from tests.launched.harness import steps_of, train, weights_of

NAMES = [name for name in templates() if name.startswith("zero")]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("templates")
    small = [
        "dsbatch.dataset=synthetic",
        "dsbatch.max_steps=2",
        "train_batch_size=64",
        "train_micro_batch_size_per_gpu=16",
    ]
    return cache(lambda name: train(read_job(name, [*small, f"dsbatch.output_dir={folder / name}"]).data))


@pytest.mark.parametrize("name", NAMES)
def test_it_trains(runs, name):
    first, second = (step["loss"] for step in steps_of(runs(name)))
    assert first == pytest.approx(math.log(10), abs=0.5)
    assert second == pytest.approx(steps_of(runs("zero1"))[1]["loss"], rel=0.01)
    torchvision.models.resnet18(num_classes=10).load_state_dict(weights_of(runs(name)), strict=True)

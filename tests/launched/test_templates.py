"""Each ZeRO template starts for real, monitor and all, and computes the same thing."""

import math
from functools import cache

import pytest
import torchvision

from dsbatch.gpu_check.models import NARROW_RESNET18, narrow_resnet18
from dsbatch.job_files.job import read_job
from dsbatch.job_files.syntax.reading import templates
from tests.launched.harness import steps_of, train, weights_of

NAMES = [name for name in templates() if name.startswith("zero")]


SMALL = ["dsbatch.dataset=synthetic", "train_batch_size=64", "train_micro_batch_size_per_gpu=16"]


def trained(name, folder, *settings):
    return train(read_job(name, [*SMALL, *settings, f"dsbatch.output_dir={folder}"]).data)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    narrow = [f"dsbatch.model={NARROW_RESNET18}", "dsbatch.max_steps=2"]
    return cache(lambda name: trained(name, tmp_path_factory.mktemp(name), *narrow))


@pytest.mark.parametrize("name", NAMES)
def test_it_trains(runs, name):
    first, second = (step["loss"] for step in steps_of(runs(name)))
    assert first == pytest.approx(math.log(10), abs=0.5)
    assert second == pytest.approx(steps_of(runs("zero1"))[1]["loss"], rel=0.01)
    narrow_resnet18().load_state_dict(weights_of(runs(name)), strict=True)


def test_the_templates_own_model_is_gathered_under_torchvisions_names(tmp_path):
    trained(
        "zero3", tmp_path, "dsbatch.max_steps=1", "dsbatch.monitor=null", "dsbatch.checkpoint_every=false"
    )
    torchvision.models.resnet18(num_classes=10).load_state_dict(weights_of(tmp_path), strict=True)

"""`generate` keeps what a job's BatchNorm learns, or writes nothing."""

import json

import pytest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.config_file import ConfigFile
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.resizing import resize
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson


def generated(gpus, asked, **section):
    config = {
        "train_batch_size": 192,
        "train_micro_batch_size_per_gpu": 16,
        "dsbatch": {"model": "resnet18", "monitor": {}} | section,
    }
    return resize(
        ConfigFile(parse_hjson("job.json", json.dumps(config, indent=2))), ResizeRequest(Layout(gpus), asked)
    )


@pytest.mark.parametrize(
    ("asked", "section", "group"),
    [
        ({"micro_batch": 32}, {}, 16),
        ({"micro_batch": 32}, {"model": "mine:model"}, 16),
        ({"micro_batch": 32}, {"model": "vgg11"}, None),
        ({"micro_batch": 32}, {"batch_norm_group": 8}, 8),
        ({"micro_batch": 32}, {"batch_norm_group": False}, False),
        ({}, {}, None),
    ],
)
def test_the_old_micro_batch_is_written_as_the_group(asked, section, group):
    made = generated(2, asked, **section)
    assert (made.job.source.data["dsbatch"].get("batch_norm_group"), made.warnings) == (group, [])


def test_a_micro_batch_that_cannot_keep_the_groups_must_be_named():
    with pytest.raises(DsbatchError, match=r"over 16 samples, which micro-batch 12 .*batch_norm_group"):
        generated(8, {})
    [warning] = generated(8, {"micro_batch": 12}).warnings
    assert "would learn something else" in warning

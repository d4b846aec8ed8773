"""The first samples of each dataset, so that the study takes an hour."""

import os

from torch.utils.data import Subset

from dsbatch.job_files.job import job_for, read_job
from dsbatch.train.datasets.loading import load_datasets

TEST_SAMPLES = 1000


def _first(name: str, data_dir: str) -> tuple[Subset, Subset]:
    train, test = load_datasets(job_for(read_job(f"resnet18-{name}", [f"dsbatch.data_dir={data_dir}"]), 2))
    return Subset(train, range(int(os.environ["STUDY_SAMPLES"]))), Subset(test, range(TEST_SAMPLES))


def mnist(data_dir: str) -> tuple[Subset, Subset]:
    return _first("mnist", data_dir)


def cifar10(data_dir: str) -> tuple[Subset, Subset]:
    return _first("cifar10", data_dir)

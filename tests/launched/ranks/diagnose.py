"""The jobs of test_diagnose.py, which each have one bottleneck."""

import os
import sys
from functools import partial
from pathlib import Path

import torch
from deepspeed.comm import comm
from torch import nn
from torch.utils.data import TensorDataset

from dsbatch.diagnose import ranks
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from tests.launched import clock
from tests.launched.harness import job
from tests.launched.toys import of_2048


class Waiting(nn.Linear):
    def __init__(self, each_sample=0.0, each_call=0.0):
        super().__init__(16, 16)
        self.each_sample, self.each_call = each_sample, each_call

    def forward(self, value):
        clock.spend(self.each_call + self.each_sample * len(value))
        return super().forward(value)


def _chain(*middle):
    return nn.Sequential(nn.Flatten(), nn.Linear(192, 16), *middle, nn.Linear(16, 10))


def steady():
    return _chain(*(Waiting(0.003) for _ in range(4)))


def costly_calls():
    return _chain(Waiting(0.001, each_call=0.02))


def slowed():
    return _chain(*(Waiting(0.012 if os.environ["RANK"] == "1" else 0.003) for _ in range(2)))


class Lstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm, self.head = nn.Embedding(400_000, 32), nn.LSTM(32, 32), nn.Linear(32, 10)

    def forward(self, tokens):
        return self.head(self.lstm(self.words(tokens).transpose(0, 1))[0][-1])


def sentences():
    return TensorDataset(torch.arange(2048 * 4).view(-1, 4), torch.arange(2048) % 10), None


class Slow(TensorDataset):
    def __getitem__(self, index):
        clock.spend(0.01)
        return super().__getitem__(index)


def slow_data():
    return Slow(*of_2048()[0].tensors), None


def job_of(model, dataset="of_2048", global_batch=32, micro_batch=8, **section):
    names = {
        "model": f"tests.launched.ranks.diagnose:{model}",
        "dataset": f"tests.launched.ranks.diagnose:{dataset}",
    }
    config = job("unused", global_batch=global_batch, micro_batch=micro_batch, **names, **section)
    return config | {"optimizer": {"type": "SGD", "params": {"lr": 0.01}}}


JOBS = {
    "data": job_of("costly_calls", "slow_data", 32, 16),
    "communication": job_of("Lstm", "sentences", 16, 8),
    "pipeline": job_of("steady", micro_batch=4, stages=2, cuts=[2]),
    "small-batch": job_of("costly_calls", micro_batch=1),
    "straggler": job_of("slowed"),
    "straggler on a pipeline": job_of("slowed", micro_batch=4, stages=2, cuts=[3]),
    "compute": job_of("steady", global_batch=64, micro_batch=16),
}


def diagnose(name):
    all_reduce = comm.cdb.all_reduce

    def slow_all_reduce(tensor, *arguments, **options):
        clock.spend(1e-7 * tensor.numel())
        return all_reduce(tensor, *arguments, **options)

    comm.cdb.all_reduce = slow_all_reduce
    ranks.run(job_for(Document("job", "", JOBS[name]), 2), Path(sys.argv[-1], name), steps=3)


CASES = {name: partial(diagnose, name) for name in JOBS}

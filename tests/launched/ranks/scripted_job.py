"""Ranks that run the product's own training on a job, with dropout off and scripted changes."""

import json
import sys
from pathlib import Path

import torch
from deepspeed.accelerator import get_accelerator

from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.monitor import graph_capture
from dsbatch.train import ranks as training
from dsbatch.train.cut_moves import CutMove
from dsbatch.train.joining import joined
from dsbatch.train.timed_steps import take_steps
from tests.emulated_gpu.graphs import Graph
from tests.launched.reference import make_exact

orders = json.loads(sys.argv[-1])
config = orders["job"]
resizes = dict(orders["resizes"])
moves = dict(orders["moves"])
graphs = []


def take_steps_and_change(monitor, count):
    for step in take_steps(monitor, count):
        yield step
        graphs.append([len(Graph.alive), Graph.replays])
        if micro_batch := resizes.get(monitor.steps_done):
            monitor.resize(micro_batch=micro_batch)
        if cuts := moves.get(monitor.steps_done):
            monitor.hooks[-1].move(monitor.steps_done, CutMove(cuts, step.micro_batch, "moved by the test"))


with joined():
    make_exact()
    graph_capture._LEAST_SPEED_UP = 0  # A replay is kept however slow it is.
    torch.nn.Dropout.forward = lambda _, value: value
    # torch computes in fp16 on any CPU, if slowly, which is enough to test the loss scale.
    type(get_accelerator()).is_fp16_supported = lambda _: True
    training.take_steps = take_steps_and_change
    training.train(job_for(Document("job", "", config), torch.distributed.get_world_size()))
    if config["dsbatch"].get("cuda_graphs"):
        folder = Path(config["dsbatch"]["output_dir"])
        (folder / f"graphs-{torch.distributed.get_rank()}.json").write_text(json.dumps(graphs))

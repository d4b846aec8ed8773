"""Ranks that run the product's own training on several jobs, with dropout off and scripted changes."""

import json
import sys
from pathlib import Path

from dsbatch.train.joining import joined

orders = json.loads(Path(sys.argv[-1]).read_text())

with joined():
    import torch
    from deepspeed.accelerator import get_accelerator

    from dsbatch.integrations.deepspeed.startup import stop_engine
    from dsbatch.job_files.job import job_for
    from dsbatch.job_files.syntax.document import Document
    from dsbatch.monitor import graph_capture
    from dsbatch.train import ranks as training
    from dsbatch.train.cut_moves import CutMove
    from tests.emulated_gpu.graphs import Graph
    from tests.launched.reference import make_exact

    make_exact()
    graph_capture._LEAST_SPEED_UP = 0  # A replay is kept however slow it is.
    torch.nn.Dropout.forward = lambda _, value: value
    # torch computes in fp16 on any CPU, if slowly, which is enough to test the loss scale.
    type(get_accelerator()).is_fp16_supported = lambda _: True
    take_steps, resizes = training.take_steps, dict(orders["resizes"])

    def take_steps_and_resize(monitor, count):
        for step in take_steps(monitor, count):
            yield step
            graphs.append([len(Graph.alive), Graph.replays])
            if step.step + 1 in resizes:
                monitor.resize(micro_batch=resizes[step.step + 1])
            if cuts := moves.get(step.step + 1):
                monitor.hooks[-1].move(
                    monitor.steps_done, CutMove(cuts, step.micro_batch, "moved by the test")
                )

    def build_engine_and_keep(*arguments):
        engines.append(build_engine(*arguments))
        return engines[-1]

    build_engine, engines = training.build_engine, []
    training.take_steps, training.build_engine = take_steps_and_resize, build_engine_and_keep
    for config in orders["jobs"]:
        folder, graphs = Path(config["dsbatch"]["output_dir"]), []
        moves = dict(orders["moves"].get(folder.name, ()))
        Graph.alive.clear()
        training.train(job_for(Document("job", "", config), torch.distributed.get_world_size()))
        if config["dsbatch"].get("cuda_graphs"):
            (folder / f"graphs-{torch.distributed.get_rank()}.json").write_text(json.dumps(graphs))
        stop_engine(engines.pop().engine)

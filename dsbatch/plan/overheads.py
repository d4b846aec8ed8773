"""The overhead of DeepSpeed's engines and the monitor, measured on a model that computes almost nothing."""

import torch
from torch import distributed, nn
from torch.utils.data import TensorDataset

from dsbatch.batch import Sizes
from dsbatch.cost_model.profile import Overhead
from dsbatch.integrations.deepspeed.pipeline import CutPipeline
from dsbatch.integrations.deepspeed.startup import start_engine, stop_engine
from dsbatch.job_files.sizes import MICRO_KEY
from dsbatch.train.setup import JobEngine
from dsbatch.train.timed_steps import time_and_peaks, timed_steps

_FEW, _MANY = 2, 18


def measure_overheads() -> list[Overhead]:
    return [_overhead(stages) for stages in sorted({1, distributed.get_world_size()})]


def _overhead(stages: int) -> Overhead:
    layers, loss = [nn.Linear(1, 1) for _ in range(stages)], nn.functional.mse_loss
    config = {MICRO_KEY: 1, "optimizer": {"type": "SGD", "params": {"lr": 0.0}}}
    engine = start_engine(
        lambda: CutPipeline(layers, range(1, stages), loss_fn=loss) if stages > 1 else layers[0], config
    )
    built = JobEngine(engine, lambda engine, batch: loss(engine(batch[0]), batch[1]), [])
    dataset = TensorDataset(torch.zeros(1, 1), torch.zeros(1, 1))
    few, many = (
        time_and_peaks(timed_steps(built, dataset, Sizes(1, count, engine.dp_world_size), 5, 1))[0]
        for count in (_FEW, _MANY)
    )
    stop_engine(engine)
    each = max(0.0, many - few) / (_MANY - _FEW)
    return Overhead(stages > 1, each, max(0.0, few - (_FEW + stages - 1) * each))

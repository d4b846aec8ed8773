"""Engines and monitors for the cases that use `dsbatch.attach` as a user's script does."""

import sys
from pathlib import Path

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.utils import groups
from torch import distributed, nn

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.weights import collect_state
from dsbatch.train.timed_steps import take_steps
from tests.launched import words

FOLDER = Path(sys.argv[-1])
RANK, RANKS = distributed.get_rank(), distributed.get_world_size()
ZERO = {
    "pipeline": {"stage": 0},
    "pipeline at zero 1": {"stage": 1},
    "zero 0": {"stage": 0},
    "zero 1": {"stage": 1, "overlap_comm": True},
    "zero 2": {"stage": 2},
    "zero 3": {"stage": 3, "stage3_param_persistence_threshold": 0, "stage3_prefetch_bucket_size": 0},
}


def start(kind, layers, loss, micro_batch=4, schedule=words.schedule, zero=(), **config):
    groups.mpu = None
    model = nn.Sequential(*layers)
    if "pipeline" in kind:
        model = PipelineModule(layers, num_stages=RANKS, loss_fn=loss, partition_method="uniform")
    config |= {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": micro_batch,
        "gradient_clipping": words.CLIPPING,
        "zero_optimization": ZERO[kind] | {"reduce_bucket_size": 200, **dict(zero)},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), **words.SGD)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=schedule, config=config)[0]
    return engine, lambda engine, batch: loss(engine(batch[0]), batch[1])


def talker(kind, micro_batch=4, config=(), **options):
    engine, loss_fn = start(kind, words.layers(), words.Loss(), micro_batch, **dict(config))
    given = {"loss_fn": loss_fn, "collate_fn": words.collate, "weight_fn": words.count}
    return engine, dsbatch.attach(engine, words.sentences(), **given, **options)


def run(engine, monitor, count, resizes=()):
    steps = []
    for _ in range(count):
        if sizes := dict(resizes).get(monitor.steps_done):
            monitor.resize(**sizes)
        steps += map(vars, take_steps(monitor, 1))
    return {"steps": steps, "weights": collect_state(engine, engine.module.state_dict(keep_vars=True))}


def refusal(work):
    try:
        work()
    except (ValueError, dsbatch.DsbatchError) as error:
        return world().gather_objects(str(error))
    return None

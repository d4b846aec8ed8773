"""The cases of test_read_losses.py, which train under `attach` with no `weight_fn`."""

import warnings
from functools import partial
from itertools import islice

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from deepspeed.utils import groups
from torch import nn

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.weights import collect_state
from tests.launched import loss_cases
from tests.launched.loss_cases import GLOBAL_BATCH, LEARNING_RATE, MICRO_BATCH, STEPS, Case
from tests.launched.ranks.engines import RANK, ZERO, refusal


def started(case):
    groups.mpu = None
    model = nn.Sequential(*case.layers())
    if "pipeline" in case.engine:
        stages = {"num_stages": 2, "partition_method": "uniform"}
        model = PipelineModule(case.layers(), loss_fn=case.loss, **stages)
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_clipping": 0,
        "zero_optimization": ZERO[case.engine] | {"reduce_bucket_size": 200},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def trained(case):
    engine, seen = started(case), []

    def loss_fn(engine, batch):
        seen.append(len(batch[0]))
        return case.loss(engine(batch[0]), batch[1])

    options = {"loss_fn": loss_fn, "collate_fn": case.collate, "shuffle": False} | case.options
    with (
        warnings.catch_warnings(record=True) as caught,
        dsbatch.attach(engine, case.data(), **options) as monitor,
    ):
        warnings.simplefilter("always")
        steps = []
        for number in range(STEPS):
            if "length_fn" not in options and number in case.resizes:
                monitor.resize(micro_batch=case.resizes[number])
            steps += map(vars, islice(monitor.epoch(), 1))
        return {
            "steps": steps,
            "weights": collect_state(engine, engine.module.state_dict(keep_vars=True)),
            "notes": monitor.summary()["notes"],
            "warnings": [str(each.message) for each in caught if "dsbatch" in each.filename],
            "seen": sum(world().gather([sum(seen)])[0]),
        }


def oom_at_the_configs_size():
    case = loss_cases.CASES["negatives"]

    def loss_fn(engine, batch):
        if monitor.steps_done == 1 and RANK == 1:
            raise torch.OutOfMemoryError("out of memory")
        return case.loss(engine(batch[0]), batch[1])

    options = {"loss_fn": loss_fn, "collate_fn": case.collate, "memory_budget": "90%"}
    with dsbatch.attach(started(case), case.data(), **options) as monitor:
        return refusal(lambda: list(monitor.epoch()))


def wrong_kind():
    return refusal(lambda: trained(Case(loss_cases.CASES["masked"].loss, options={"loss_kind": "mean"})))


CASES = {name: partial(trained, case) for name, case in loss_cases.CASES.items()}
CASES |= {"oom": oom_at_the_configs_size, "wrong kind": wrong_kind}

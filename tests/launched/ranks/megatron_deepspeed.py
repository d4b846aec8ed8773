"""The cases of test_megatron_deepspeed.py. No package index has Megatron-DeepSpeed.

So a real `PipelineEngine` runs under a small `megatron.training` that calls it as that trainer does.
"""

import sys
from argparse import Namespace
from functools import partial
from itertools import count
from pathlib import Path
from types import ModuleType

import deepspeed
import torch
from deepspeed.pipe import PipelineModule
from torch import nn

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import world
from tests.launched import clock
from tests.launched.harness import steps_of

FOLDER = Path(sys.argv[-1])
MICRO_BATCH = 2
GLOBAL_BATCHES = [8] * 2 + [16] * 6


class GPTModelPipe(PipelineModule):
    __module__ = "megatron.model.gpt_model"


def masked_mean(logits, labels):
    targets, mask = labels
    return (
        nn.functional.cross_entropy(logits.transpose(1, 2), targets, reduction="none") * mask
    ).sum() / mask.sum()


def make_engine(stages, flags):
    torch.manual_seed(0)
    layers = [nn.Embedding(32, 8), nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 32)]
    model = GPTModelPipe(layers, stages, loss_fn=masked_mean, partition_method="uniform")
    config = {
        "train_batch_size": 16,
        "train_micro_batch_size_per_gpu": MICRO_BATCH,
        "gradient_clipping": 0.05,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.5)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]

    def split(batch):
        text = batch["text"]
        return text[:, :-1], (
            text[:, 1:],
            (text[:, 1:] > 8 if flags.eod_mask_loss else text[:, 1:] >= 0).float(),
        )

    def cost_and_fail(_, inputs, output):
        clock.spend(0.1)
        if flags.has_oom and flags.curr_iteration == 6 and len(output) > MICRO_BATCH:
            raise torch.OutOfMemoryError("out of memory")

    engine.set_batch_fn(split)
    layers[1].register_forward_hook(cost_and_fail)
    layers[3].register_forward_hook(lambda *_: clock.spend(0.1))
    return engine


def install_trainer(flags):
    training = ModuleType("megatron.training")

    def train_step(forward_step_func, data_iterator, model, optimizer, opt_param_scheduler, config):
        return model[0].train_batch(data_iter=data_iterator)

    def train(engine, batches):
        losses = []
        for flags.curr_iteration, global_batch in enumerate(GLOBAL_BATCHES):
            engine.set_train_batch_size(global_batch)
            losses.append(float(training.train_step(None, batches, [engine], None, None, None)))
        return [*losses, float(engine.eval_batch(batches))]

    vars(training).update(get_args=lambda: flags, train_step=train_step, train=train)
    sys.modules["megatron.training"] = training
    return training


def trained(stages, is_monitored, **changed):
    defaults = {"deepspeed": True, "ds_pipeline_enabled": True, "eod_mask_loss": False, "has_oom": False}
    flags = Namespace(**defaults | changed, micro_batch_size=MICRO_BATCH, train_iters=None, save=FOLDER)
    flags.has_oom &= is_monitored
    training = install_trainer(flags)
    monitor = dsbatch.attach_pretrain() if is_monitored else None
    engine = make_engine(stages, flags)
    generator = torch.Generator().manual_seed(engine.grid.get_data_parallel_rank())
    batches = ({"text": torch.randint(32, (MICRO_BATCH, 9), generator=generator)} for _ in count())
    losses = training.train(engine, batches)
    own = torch.cat([weight.detach().flatten().cpu() for weight in engine.parameters()])
    return {
        "weights": torch.cat(world().gather_objects(own)),
        "losses": losses,
        "notes": monitor and monitor.summary()["notes"],
    }


def compared(stages, **flags):
    plain = trained(stages, False, **flags)
    ours = trained(stages, True, **flags)
    records = FOLDER / "dsbatch"
    return ours | {"steps": steps_of(records) if records.exists() else []}, plain


CASES = {
    "two stages": partial(compared, 2, has_oom=True),
    "data parallel": partial(compared, 1),
    "masks": partial(compared, 2, eod_mask_loss=True),
    "no pipeline": partial(compared, 1, ds_pipeline_enabled=False),
}

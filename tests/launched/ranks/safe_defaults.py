"""The cases of test_safe_defaults.py, which run `attach` under its defaults."""

import copy
import random
import resource
import sys
import warnings
from functools import partial
from itertools import chain
from pathlib import Path

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin, PartialState
from accelerate.state import AcceleratorState
from deepspeed.accelerator import get_accelerator
from torch import nn
from torch.nn.functional import batch_norm, cross_entropy
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

import dsbatch
from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.accelerator import world

folder = Path(sys.argv[-1])
RANK = world().rank
warnings.simplefilter("ignore")
type(get_accelerator()).is_fp16_supported = lambda _: True
values = torch.randn(96, 8, generator=torch.Generator().manual_seed(0))
DATA = TensorDataset(values, values.argmax(1))


class Stream(IterableDataset):
    def __init__(self, indices, shuffle=None):
        self.indices, self.shuffle = indices, shuffle

    def __iter__(self):
        indices = list(self.indices)
        (self.shuffle or len)(indices)
        return (DATA[index] for index in indices)


class OverTokens(nn.BatchNorm1d):
    """Its input has two rows for each sample."""


class Functional(nn.Module):
    def forward(self, value):
        return batch_norm(value, None, None, training=True)


def model_with(norm):
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(8, 8), norm(), nn.Tanh()) for _ in range(3)]
    return nn.Sequential(*blocks, nn.Linear(8, 8))


def plain_norm():
    return nn.BatchNorm1d(8)


def token_norm():
    return nn.Sequential(
        nn.Unflatten(1, (2, 4)), nn.Flatten(0, 1), OverTokens(4), nn.Unflatten(0, (-1, 2)), nn.Flatten()
    )


def engine_of(model, micro_batch=4, optimizer=None, **config):
    config = {"train_batch_size": 32, "train_micro_batch_size_per_gpu": micro_batch} | config
    config |= {"gradient_clipping": 0, "zero_allow_untested_optimizer": True}
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def loss_fn(engine, batch):
    return cross_entropy(engine(batch[0]), batch[1])


def plainly(model, group):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in torch.arange(len(DATA)).split(32):
        optimizer.zero_grad()
        for indices in step.split(group):
            (loss_fn(model, DATA[indices]) * group / 32).backward()
        optimizer.step()
    return model


def trained(model, micro_batch=4, resize=None, data=DATA, state=None, group=None, zero=0, **options):
    """The micro-batches, the notes, and the largest difference from plain PyTorch over such groups."""
    expected = plainly(copy.deepcopy(model), group or micro_batch)
    engine = engine_of(model, micro_batch, zero_optimization={"stage": zero, "reduce_bucket_size": 100})
    with dsbatch.attach(engine, data, **{"loss_fn": loss_fn, "shuffle": False} | options) as monitor:
        if state:
            monitor.load_state_dict(state(monitor.state_dict()))
        if resize:
            monitor.resize(micro_batch=resize)
        sizes = [step.micro_batch for step in monitor.epoch()]
        notes, saved = monitor.summary()["notes"], monitor.state_dict()["batch_norm_group"]
    pairs = zip(model.parameters(), expected.parameters(), strict=True)
    error = max((ours.cpu() - theirs).abs().max().item() for ours, theirs in pairs)
    return {"sizes": sizes, "notes": notes, "error": error, "group": saved}


def refusal(work):
    try:
        work()
    except (DsbatchError, KeyError) as error:
        return str(error)
    return None


def without_group(state):
    return {key: value for key, value in state.items() if key != "batch_norm_group"}


def short_of_memory(fits):
    """A loss that runs out of memory on rank 1 unless `fits` its engine and batch."""

    def loss(engine, batch):
        if RANK and not fits(engine, batch):
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return loss_fn(engine, batch)

    return loss


def is_recomputed(engine, _):
    return "forward" in vars(engine.module)


def times_trained(data, **options):
    seen = []

    def loss(engine, batch):
        seen.extend(batch[0][:, 0].tolist())
        return loss_fn(engine, batch)

    with dsbatch.attach(
        engine_of(nn.Linear(8, 8)), data, loss_fn=loss, loss_kind="sample_mean", **options
    ) as monitor:
        list(monitor.epoch())
    everyone = [value for by_rank in world().gather_objects(seen) for value in by_rank]
    return len(everyone) / len(data.indices), len(set(everyone))


def seeding_itself():
    random.seed(RANK)
    for _ in range(1100):
        yield torch.full((8,), random.random()), 0


def drawn_by_a_stream_that_seeds_itself():
    random.seed(0)
    engine, drawn = engine_of(nn.Linear(8, 8), 200, train_batch_size=400), set()

    def noting(engine, batch):
        drawn.update(batch[0][:, 0].tolist())
        return loss_fn(engine, batch)

    with dsbatch.attach(engine, seeding_itself(), loss_fn=noting) as monitor:
        list(monitor.epoch())
    return len(set().union(*world().gather_objects(drawn)))


def unscaled_fp16():
    engine = engine_of(nn.Linear(8, 8), fp16={"enabled": True})
    return refusal(lambda: dsbatch.attach(engine, DATA, loss_fn=loss_fn))


def full_disk():
    usual, hard = resource.getrlimit(resource.RLIMIT_FSIZE)
    engine = engine_of(nn.Linear(8, 8))
    with dsbatch.attach(engine, DATA, loss_fn=loss_fn, output_dir=folder / "full") as monitor:
        for step in monitor.epoch():
            is_full = RANK == 0 and step.step == 0
            room = (folder / "full/steps.jsonl").stat().st_size + 10 if is_full else usual
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, hard))
        return monitor.summary()["notes"]


def failing(engine, batch):
    raise KeyError("a real fault") if RANK else torch.OutOfMemoryError("CUDA out of memory.")


def accelerate_loop():
    Accelerator(cpu=get_accelerator().device_name() == "cpu")
    model = nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    engine = engine_of(model, optimizer=optimizer)
    found = {"no scheduler": refusal(lambda: dsbatch.attach(engine, DATA, loss_fn=loss_fn))}
    for name, given in (("own scheduler", False), ("scheduler", scheduler)):
        with dsbatch.attach(engine, DATA, loss_fn=loss_fn, scheduler=given) as monitor:
            found[name] = [step.lr for step in monitor.epoch()]
    return found


def prepared_loader():
    """The weights after two epochs of an accelerate loop, and of `attach` on its loader and scheduler."""
    found = []
    for is_attached in (False, True):
        AcceleratorState._reset_state(True)
        plugin = DeepSpeedPlugin(zero_stage=2, gradient_accumulation_steps=2)
        PartialState(cpu=get_accelerator().device_name() == "cpu")
        accelerator = Accelerator(deepspeed_plugin=plugin)
        torch.manual_seed(0)
        model = nn.Linear(8, 8)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        loader = DataLoader(DATA, 4, shuffle=True, generator=torch.Generator().manual_seed(1))
        model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
        if is_attached:
            with dsbatch.attach(model, loader, loss_fn=loss_fn, scheduler=scheduler) as monitor:
                monitor.resize(micro_batch=8)
                list(chain(monitor.epoch(), monitor.epoch()))
        else:
            for batch in chain(loader, loader):
                with accelerator.accumulate(model):
                    accelerator.backward(loss_fn(model, batch))
                    optimizer.step()
                    scheduler.step()
        found.append({name: weight.cpu() for name, weight in model.module.state_dict().items()})
    return found


def with_norm(norm, *arguments, **options):
    return lambda: trained(model_with(norm), *arguments, **options)


random.seed(RANK)
IN_TURN = [index for index in range(96) if index // 4 % 2 == RANK]
CASES = {
    "larger": with_norm(plain_norm, resize=16),
    "smaller": with_norm(plain_norm, 8, resize=2),
    "turned off": with_norm(plain_norm, resize=16, group=16, batch_norm_group=False),
    "older state": with_norm(plain_norm, resize=16, group=16, state=without_group),
    "saved group": with_norm(plain_norm, 8, group=4, state=lambda state: state | {"batch_norm_group": 4}),
    "tokens": with_norm(token_norm, resize=16),
    "functional": with_norm(Functional, resize=16),
    "collated": with_norm(plain_norm, resize=16, collate_fn=default_collate),
    "streamed": with_norm(plain_norm, resize=16, data=Stream(IN_TURN)),
    ("recomputed", 0): with_norm(plain_norm, 8, zero=0, loss_fn=short_of_memory(is_recomputed)),
    ("recomputed", 2): with_norm(plain_norm, 8, zero=2, loss_fn=short_of_memory(is_recomputed)),
    "no room": partial(refusal, with_norm(plain_norm, 8, loss_fn=short_of_memory(lambda *_: False))),
    "no budget": with_norm(nn.Identity, 16, loss_fn=short_of_memory(lambda _, batch: len(batch[0]) <= 4)),
    "both fail": partial(refusal, with_norm(nn.Identity, loss_fn=failing)),
    "global shuffle": partial(refusal, lambda: times_trained(Stream(range(96), random.shuffle))),
    "own shuffle": partial(refusal, lambda: times_trained(Stream(range(96), random.Random(RANK).shuffle))),
    "declared": lambda: times_trained(Stream(range(96), random.shuffle), stream="shared"),
    "alike at first": lambda: times_trained(Stream([0] * 7 + list(range(89)))),
    "seeding itself": drawn_by_a_stream_that_seeds_itself,
    "fp16": unscaled_fp16,
    "full disk": full_disk,
    "accelerate loop": accelerate_loop,
    "prepared loader": prepared_loader,
}

"""Prints, as JSON, why DeepSpeed's engine refuses each config, or null if it takes an optimizer step.

Its input lists pairs of a world size and a config. The engine is the real one, as rank 0 of PyTorch's process
group that skips all communication. That changes global state, so it needs a process of its own.
"""

import contextlib
import gc
import io
import json
import os
import sys

os.environ |= {"DS_ACCELERATOR": "cpu", "LOCAL_RANK": "0", "RANK": "0"}

import deepspeed
import torch
from deepspeed.utils import groups
from torch.testing._internal.distributed.fake_pg import FakeStore

_FRESH_GROUPS = {name: value for name, value in vars(groups).items() if value is None or value == {}}


def join(world_size):
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    vars(groups).update({name: None if value is None else {} for name, value in _FRESH_GROUPS.items()})
    deepspeed.comm.comm.cdb = None
    os.environ["WORLD_SIZE"] = str(world_size)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
    deepspeed.init_distributed()


def take_a_step(config):
    model = torch.nn.Linear(8, 8)
    if is_pipeline := "pipeline" in config:
        model = deepspeed.PipelineModule([model], num_stages=1, loss_fn=torch.nn.MSELoss())
    engine = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)[0]
    inputs = torch.ones(1, 8, dtype=engine.get_data_types()[0])
    if hook := getattr(engine, "first_dataloader_check", None):
        hook.remove()  # AutoTP compares the inputs of its ranks, which needs communication.
    if is_pipeline:
        engine.train_batch(iter([(inputs, inputs)]))
    else:
        engine.backward(engine(inputs).sum())
        engine.step()


def refusal(world_size, config):
    join(world_size)
    try:
        take_a_step(config)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    gc.freeze()
    with contextlib.redirect_stdout(io.StringIO()):
        refusals = [refusal(*case) for case in json.load(sys.stdin)]
    print(json.dumps(refusals))

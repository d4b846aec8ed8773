"""A plain PyTorch loop that owns its data and its steps, and asks a `Controller` for the sizes."""

import json
import sys

import torch
from torch import distributed, nn

from dsbatch.batch import Sizes
from dsbatch.monitor.backend import Backend, StepOutcome
from dsbatch.monitor.controller import Controller, StepCounts
from dsbatch.monitor.oom import raises_oom
from dsbatch.policy.budget import Budget
from dsbatch.policy.state import SizeLimits
from tests.launched import clock


class Plain(Backend):
    device, recovers, sizes, lr = torch.device("cpu"), True, Sizes(16, 1, 1), 0.1

    def __init__(self, module):
        self.module, self.optimizer = module, torch.optim.SGD(module.parameters(), self.lr)


def passes(step):
    for part in data[step].split(backend.sizes.micro_batch):
        clock.spend(1)
        torch.empty(2**50 * (step == 2 and len(part) > 4), dtype=torch.uint8)
        losses.append(backend.module(part).square().mean() / backend.sizes.accumulation)
        losses[-1].backward()


clock.install()
distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
torch.manual_seed(0)
data, backend, records = torch.randn(7, 16, 4), Plain(nn.Linear(4, 2)), []
controller = Controller(backend, Budget.parse([[0, "90%"], [5, "80%"]]), SizeLimits())
for step in range(7):
    if step == 4:
        controller.rebind(backend := Plain(backend.module))
    backend.sizes = controller.before_step(step)
    while True:
        backend.optimizer.zero_grad()
        losses = []
        controller.start_step()
        if not raises_oom(lambda step=step: passes(step)):
            break
        backend.sizes = controller.on_oom(rank=0)
    backend.optimizer.step()
    outcome = StepOutcome(sum(losses).detach(), backend.lr)
    records.append(vars(controller.after_step(outcome, StepCounts(samples=16, own_samples=16))))
print(json.dumps({"steps": records, "has_deepspeed": "deepspeed" in sys.modules}))

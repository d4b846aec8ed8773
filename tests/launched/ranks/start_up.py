"""The cases of test_start_up.py: the profile of a slow model, and clipping in a model with experts."""

import sys

import deepspeed
import torch
from deepspeed.moe.layer import MoE
from torch import distributed, nn

from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.clipping import clip_all_at_once
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.train.auto_layout import choose_layout
from dsbatch.train.setup import prepare
from tests.launched.harness import TOYS, job


def weights_with_experts(change):
    torch.manual_seed(distributed.get_rank())
    model = MoE(8, nn.Linear(8, 8), num_experts=2, ep_size=2, use_rts=False, drop_tokens=False)
    config = {"train_batch_size": 32, "gradient_clipping": 0.01}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    change(engine)
    engine.backward(engine(torch.randn(16, 8, device=engine.device))[0].square().sum())
    engine.step()
    return torch.cat([each.flatten() for each in model.parameters()]).tolist()


def profiled():
    toy = {"model": f"{TOYS}:sleepy", "dataset": f"{TOYS}:of_2048", "monitor": {}}
    slow = job_for(Document("job", "", job(sys.argv[-1], global_batch=2048, **toy)), 2)
    layout = choose_layout(slow, prepare(slow))
    seconds = {candidate.micro_batch: candidate.seconds_per_step for candidate in layout.expected}
    return world().gather_objects(layout.profile.micro_batches), seconds


def clipped():
    return world().gather_objects([weights_with_experts(change) for change in (clip_all_at_once, id)])


CASES = {"profiled": profiled, "clipped": clipped}

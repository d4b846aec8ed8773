"""The cases of test_speedups.py on emulated GPUs, where memory runs out for real."""

from functools import partial

import deepspeed
import torch
import transformers
from torch import nn
from torch.nn import functional

import dsbatch
from dsbatch.policy.speedups import NAMES
from dsbatch.units import MIB
from tests.emulated_gpu import flash_attention
from tests.launched import trainer_jobs as jobs
from tests.launched.ranks.speedups import compared, resumed, trained, with_faults
from tests.launched.ranks.trainer_runs import weights_of
from tests.launched.toys import Hungry

LENGTH = 128
WIDE = {"vocab_size": 64, "intermediate_size": 2**14, "num_hidden_layers": 4}
"""A layer saves 32 MiB for a sample."""
WORDY = {"vocab_size": 2**17, "intermediate_size": 16, "num_hidden_layers": 1}
"""A sample's logits take 64 MiB."""


def limited(sizes, arguments, rooms_mib, **settings):
    """`rooms_mib` has the budgets above what a rank holds outside its allocator, by their first step."""

    def model():
        torch.manual_seed(0)
        config = transformers.LlamaConfig(hidden_size=8, num_attention_heads=2, **sizes)
        return transformers.LlamaForCausalLM(config)

    data = [dict.fromkeys(("input_ids", "labels"), (text * LENGTH)[:LENGTH]) for text in jobs.texts(12)]
    make = partial(jobs.causal, model=model, data=data)
    arguments = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1} | arguments
    free, total = torch.cuda.mem_get_info()
    budgets = [[step, total - free + room * MIB] for step, room in rooms_mib.items()]
    settings |= {"memory_budget": budgets, "speedups": NAMES, "max_tokens": None}
    return trained("limited", 2, make, arguments, settings), trained("plain", 2, make, arguments)


class Counting(nn.Module):
    """Its output depends on how often it has run."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, value):
        self.calls += 1
        return (value * (1 + 1 / self.calls)).tanh()


def own_model(loss_kind, speedups="auto"):
    """`attach` at micro-batch 1, where a sample saves 256 MiB and the GPU has about 200 MiB left."""

    def model():
        torch.manual_seed(0)
        blocks = (nn.Sequential(nn.Linear(8, 8), Counting(), Hungry()) for _ in range(4))
        return nn.Sequential(*blocks)

    data = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    plain, ours = model(), model()
    config = {"train_batch_size": 1, "gradient_clipping": 0}
    engine = deepspeed.initialize(
        model=ours, optimizer=torch.optim.SGD(ours.parameters(), 0.1), config=config
    )[0]
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for sample in data.split(1):
        functional.mse_loss(plain(sample), sample).backward()
        optimizer.step()
        optimizer.zero_grad()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 220 * MIB, dtype=torch.uint8, device="cuda")
    settings = {"shuffle": False, "loss_kind": loss_kind, "speedups": speedups, "weight_fn": len}
    monitor = dsbatch.attach(
        engine, data, loss_fn=lambda engine, batch: functional.mse_loss(engine(batch), batch), **settings
    )
    try:
        steps = list(map(vars, monitor.epoch()))
    except dsbatch.DsbatchError as error:
        return str(error)
    del taken
    return {"steps": steps, "weights": weights_of(ours)}, {"weights": weights_of(plain)}


def counting_kernel_calls(name):
    return *compared(name), flash_attention.calls


CASES = {
    **{("own model", kind): partial(own_model, kind) for kind in ("auto", "as_loaded")},
    ("own model", "no speed-ups"): partial(own_model, "auto", []),
    "no checkpointing": partial(
        limited, WIDE, {"gradient_checkpointing": False, "max_steps": 2}, {0: 130}, loss_kind="as_loaded"
    ),
    "logits": partial(limited, WORDY, {"max_steps": 2}, {0: 130}),
    "shrinking": partial(limited, WIDE, {"max_steps": 6}, {0: 600, 3: 130, 5: 600}),
    "bf16 at ZeRO 3": partial(counting_kernel_calls, "bf16 at ZeRO 3"),
    "LoRA with faults": partial(with_faults, "LoRA"),
    "resumed": resumed,
}

"""The cases of test_speedups.py on emulated GPUs, where memory runs out for real."""

from functools import partial

import torch
import transformers

from dsbatch.policy.speedups import NAMES
from dsbatch.units import MIB
from tests.launched import trainer_jobs as jobs
from tests.launched.ranks.speedups import compared, trained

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


CASES = {
    "no checkpointing": partial(
        limited, WIDE, {"gradient_checkpointing": False, "max_steps": 2}, {0: 130}, loss_kind="as_loaded"
    ),
    "logits": partial(limited, WORDY, {"max_steps": 2}, {0: 130}),
    "shrinking": partial(limited, WIDE, {"max_steps": 6}, {0: 600, 3: 130, 5: 600}),
    "bf16 at ZeRO 3": partial(compared, "bf16 at ZeRO 3"),
}

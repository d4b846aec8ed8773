"""The cases of test_zero_recovery.py, in which a small Llama runs out of memory at random operations."""

import gc
import random
import re
import resource
import time
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

import deepspeed
import torch
from deepspeed.utils import groups
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import LlamaConfig, LlamaForCausalLM

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.integrations.deepspeed.weights import collect_state
from dsbatch.train.timed_steps import take_steps
from dsbatch.units import MIB
from tests.launched.ranks.engines import RANK, RANKS
from tests.launched.test_zero_recovery import ENGINES

STEPS = 3


class Fault(TorchDispatchMode):
    """Runs out of memory in that tensor operation of a step, be it the model's or DeepSpeed's."""

    def __init__(self, at=0):
        super().__init__()
        self.at, self.count = at, 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        self.count += operation.namespace == "aten" and not operation.is_view
        if self.at and self.count == self.at:
            self.at = 0
            time.sleep(0.02 * (self.count % 2))  # So that the other ranks are stuck in a collective.
            raise torch.OutOfMemoryError("out of memory, as the test asks")
        return operation(*args, **(kwargs or {}))


def llama(vocabulary, dropout):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1, "num_attention_heads": 2}
    options = {"attention_dropout": dropout, "tie_word_embeddings": True, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig(vocab_size=vocabulary, **sizes, **options)).train()


def start(vocabulary=50, dropout=0.1, *, bf16=False, reentrant=None, lora=False, has_reference=False, **zero):
    groups.mpu, model = None, llama(vocabulary, dropout)
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, init_lora_weights=False))
    if zero["stage"] == 3:
        zero |= {"stage3_param_persistence_threshold": 20, "stage3_prefetch_bucket_size": 600}
        zero |= {"stage3_max_reuse_distance": 0}
    config = {
        "train_micro_batch_size_per_gpu": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.5,
        "bf16": {"enabled": bf16},
        "zero_optimization": zero | {"reduce_bucket_size": 700},
        "zero_force_ds_cpu_optimizer": False,
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(
        [each for each in model.parameters() if each.requires_grad], 0.2, momentum=0.9
    )
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    reference = has_reference and deepspeed.initialize(model=llama(vocabulary, 0), config=config)[0]
    torch.manual_seed(RANK)
    if has_reference:
        gc.freeze()  # Some scripts do, and it hides the engines from the garbage collector's list.

    def loss_fn(engine, tokens):
        with torch.no_grad():
            scale = reference(tokens, labels=tokens).loss if reference else 1
        return engine(tokens, labels=tokens).loss / scale

    return engine, loss_fn


def weights_of(engine):
    return collect_state(engine, engine.module.state_dict(keep_vars=True))


def finish(engine, steps):
    result = {"replays": [step.replays for step in steps], "weights": weights_of(engine)}
    engine.destroy()
    return result


def with_faults(name):
    """A run at micro-batch 1, and one that starts each step at 2 and fails on some rank."""
    data = torch.randint(50, (64, 6), generator=torch.Generator().manual_seed(0))
    draw, outcomes, operations = random.Random(f"{name} {RANKS}"), [], []
    for fails in (False, True):
        engine, loss_fn = start(**ENGINES[name])
        monitor, steps = dsbatch.attach(engine, data, loss_fn=loss_fn, memory_budget="90%"), []
        guard, stock = monitor._backend._guard, monitor._backend._guard.run
        for step in range(STEPS):
            # At micro-batch 2 a step has half the passes, and so about half the operations.
            at = draw.randint(1, int(0.42 * min(operations))) if fails else 0
            fault = Fault(at * (draw.randrange(RANKS + 1) in (RANK, RANKS)) if fails else 0)
            guard.run = partial(run_with, stock, fault) if fails or step == 2 else stock
            monitor.resize(micro_batch=1 + fails)
            steps += take_steps(monitor, 1)
            operations += [] if fails or step != 2 else [min(world().gather([fault.count])[0])]
        outcomes.append(finish(engine, steps))
    return outcomes


def run_with(run, fault, passes, *rest):
    def faulty():
        with nullcontext() if fault.count else fault:  # Only the first attempt is counted, and may fail.
            passes()

    run(faulty, *rest)


@contextmanager
def limited(extra_bytes):
    """A real limit on this rank's memory, at that much more than it holds."""
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        allowed = torch.cuda.memory_reserved() + extra_bytes
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        yield
        torch.cuda.set_per_process_memory_fraction(1.0)
        return
    held = 1024 * int(re.search(r"VmData:\s+(\d+)", Path("/proc/self/status").read_text())[1])
    usual = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (held + extra_bytes, usual[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, usual)


def under_a_limit(stage):
    """The logits of four samples take 128 MiB, and a step needs several tensors of that size."""
    data, outcomes = torch.randint(50, (16, 256), generator=torch.Generator().manual_seed(0)), []
    for is_limited in (False, True):
        engine, loss_fn = start(2**15, 0, stage=stage)
        monitor = dsbatch.attach(engine, data, loss_fn=loss_fn, memory_budget="90%")
        monitor.resize(micro_batch=4 if is_limited else 1)
        with limited(350 * MIB) if is_limited and RANK == RANKS - 1 else nullcontext():
            steps = list(take_steps(monitor, 1))
        outcomes.append(finish(engine, steps))
    return outcomes


if RANKS == 3:
    world()._mesh = None  # As across machines, the vote then goes over gloo.
CASES = {name: partial(with_faults, name) for name in ENGINES}
CASES |= {("limit", stage): partial(under_a_limit, stage) for stage in (2, 3)}

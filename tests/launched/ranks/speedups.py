"""The cases of test_speedups.py, each trained with the unmodified Trainer and with speed-ups."""

import random
import sys
from functools import partial
from pathlib import Path

import deepspeed
import peft
import torch
import transformers

import dsbatch
from dsbatch.integrations.transformers.backend import TrainerBackend
from dsbatch.policy.speedups import NAMES
from tests.launched import trainer_jobs as jobs
from tests.launched.harness import steps_of
from tests.launched.ranks import trainer_runs
from tests.launched.ranks.zero_recovery import Fault

folder = Path(sys.argv[-1])
RANK = torch.distributed.get_rank()
LAYERS = 3
ARGUMENTS = {"gradient_checkpointing": True, "max_steps": 5}
REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}


def llama():
    return jobs.llama(num_hidden_layers=LAYERS, tie_word_embeddings=True)


def with_lora():
    return peft.get_peft_model(llama(), peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False))


class LateReader(transformers.Trainer):
    """From the fourth step on, it records the accuracy."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        if self.state.global_step >= 3:
            self.use(outputs.logits, inputs["labels"])
        return loss

    def use(self, logits, labels):
        self.accuracy = float((logits[:, :-1].argmax(-1) == labels[:, 1:]).float().mean())


class LateKeeper(LateReader):
    def use(self, logits, labels):
        self.logits = logits.detach()


def job(model=llama, **options):
    return partial(jobs.causal, model=model, data=jobs.with_prompts(60), **options)


JOBS = {
    # The job, the ZeRO stage, the Trainer's arguments, and the monitor's.
    **{f"ZeRO {stage}": (job(), stage, {}, {}) for stage in range(4)},
    "reentrant": (job(), 3, REENTRANT, {}),
    "LoRA": (job(with_lora), 3, REENTRANT, {}),
    "bf16": (job(), 2, {"bf16": True}, {}),
    "bf16 at ZeRO 3": (job(), 3, {"bf16": True}, {}),
    "evaluation": (job(), 3, {"eval_strategy": "steps", "eval_steps": 1}, {}),
    "token mean": (job(kind=jobs.TokenMeanTrainer), 2, {}, {}),
    "subclass": (job(kind=jobs.calling_super(transformers.Trainer)), 2, {}, {}),
    "as loaded": (job(), 3, {}, {"loss_kind": "as_loaded"}),
    "negatives": (job(kind=jobs.ContrastiveTrainer), 2, {}, {}),
    "reader": (job(kind=LateReader), 3, {}, {}),
    "keeper": (job(kind=LateKeeper), 2, {}, {}),
    "none": (job(), 2, {}, {"speedups": []}),
    "auto": (job(), 2, {}, {"speedups": "auto"}),
}


def trained(name, stage, make, arguments, settings=None, resume=None):
    trainer = trainer_runs.made(folder, make, stage, name, ARGUMENTS | arguments)
    if settings is None:
        return trainer_runs.trained(trainer, monitored=False)
    settings = {"speedups": list(NAMES), "max_tokens": 60} | settings
    run = trainer_runs.trained(trainer, monitored=True, resume=resume, **settings)
    return run | {"steps": steps_of(folder / name / "dsbatch") if RANK == 0 else []}


def compared(name):
    make, stage, arguments, settings = JOBS[name]
    return trained(name, stage, make, arguments, settings), trained("plain", stage, make, arguments)


def with_faults(name):
    """In each step but the first, one rank runs out of memory at a random operation."""
    make, stage, arguments, settings = JOBS[name]
    draw, counts, stock = random.Random(name), {}, TrainerBackend.step

    def step(backend, batches, check, conditions, **options):
        number = backend.trainer.state.global_step
        if number in counts:
            return stock(backend, batches, check, conditions, **options)
        at, rank = draw.randint(1, int(0.5 * counts[0]) if number else 1), draw.randrange(2)
        fault = Fault(at if number and rank == RANK else 0)
        try:
            return stock(backend, batches, check, conditions._replace(memory_limit=fault), **options)
        finally:
            counts[number] = min(backend.ranks.gather([fault.count])[0])

    plain = trained("plain", stage, make, arguments)
    TrainerBackend.step = step
    # No ban, so that each step fails with all its speed-ups on.
    sys.modules["dsbatch.policy.ban"].ban_steps = lambda _: 1
    return trained(f"{name} with faults", stage, make, arguments, settings), plain


def resumed():
    arguments = {"save_strategy": "steps", "save_steps": 3}
    trained("resumed", 3, job(), arguments, {})
    ours = trained("resumed", 3, job(), arguments, {}, resume=str(folder / "resumed/checkpoint-3"))
    return ours, trained("plain", 3, job(), {})


def attached(
    stage, loss_fn=lambda engine, batch: engine(**batch), length_fn=lambda sample: len(sample["labels"])
):
    """`attach`, against plain PyTorch on the same steps."""
    data, collate = jobs.with_prompts(48), transformers.DataCollatorForSeq2Seq(jobs.tokenizer())
    plain = llama()
    optimizer = torch.optim.SGD(plain.parameters(), 0.1)
    for first in range(0, len(data), 8):
        plain(**collate(data[first : first + 8])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model = llama()
    model.gradient_checkpointing_enable()
    zero = {"stage": stage, "reduce_bucket_size": 5000, "stage3_param_persistence_threshold": 20}
    config = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2, "gradient_clipping": 0}
    config |= {"zero_optimization": zero, "zero_allow_untested_optimizer": True}
    engine = deepspeed.initialize(
        model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1), config=config
    )[0]
    functions = {
        "loss_fn": loss_fn,
        "length_fn": length_fn,
        "collate_fn": lambda samples: dict(collate(samples)),
    }
    with dsbatch.attach(engine, data, shuffle=False, max_tokens=40, speedups=NAMES, **functions) as monitor:
        steps = list(map(vars, monitor.epoch()))
    ours = {"weights": trainer_runs.weights_of(model), "steps": steps, "notes": monitor.summary()["notes"]}
    return ours, {"weights": dict(plain.named_parameters())}


def with_accuracy(engine, batch):
    outputs = engine(**batch)
    return outputs.loss, {"accuracy": (outputs.logits.argmax(-1) == batch["labels"]).float().mean()}


CASES = {name: partial(compared, name) for name in JOBS}
CASES |= {("faults", name): partial(with_faults, name) for name in JOBS}
CASES["resumed"] = resumed
CASES |= {("attach", stage): partial(attached, stage) for stage in (0, 2, 3)}
CASES["attach", "reads logits"] = partial(attached, 3, loss_fn=with_accuracy)
CASES["attach", "other lengths"] = partial(attached, 2, length_fn=lambda sample: 2 + len(sample["labels"]))

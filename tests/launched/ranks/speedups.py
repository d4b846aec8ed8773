"""The cases of test_speedups.py, each trained with the unmodified Trainer and with speed-ups."""

import random
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import deepspeed
import peft.helpers
import torch
import transformers

import dsbatch
from dsbatch.integrations.transformers.backend import TrainerBackend
from dsbatch.overrides import override
from dsbatch.policy.speedups import NAMES
from tests.launched import trainer_jobs as jobs
from tests.launched.harness import steps_of
from tests.launched.ranks import trainer_runs
from tests.launched.ranks.zero_recovery import Fault

folder = Path(sys.argv[-1])
RANK = torch.distributed.get_rank()
LAYERS = 2
ARGUMENTS = {"gradient_checkpointing": True, "max_steps": 5}
REENTRANT = {"gradient_checkpointing_kwargs": {"use_reentrant": True}}


def llama():
    return jobs.llama(num_hidden_layers=LAYERS, tie_word_embeddings=True)


def with_lora(model=llama, **options):
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False, **options)
    return peft.get_peft_model(model(), config)


def with_an_adapted_head():
    return with_lora(partial(jobs.llama, num_hidden_layers=LAYERS), target_modules=["q_proj", "lm_head"])


class Regularising(transformers.Trainer):
    """At ZeRO 3 the weight that it reads is empty, unless ZeRO happens to keep it for backward."""

    def compute_loss(self, *args, **kwargs):
        weight = self.model.model.layers[0].mlp.up_proj.weight
        return super().compute_loss(*args, **kwargs) * (1 + weight.detach().square().sum())


class Casting(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        weight = self.model.lm_head.weight
        return super().compute_loss(*args, **kwargs).type_as(weight).to(weight.data.dtype)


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


class Perturbing(transformers.Trainer):
    def training_step(self, model, *args, **kwargs):
        self.model.model.norm.weight.data += 0.1
        loss = super().training_step(model, *args, **kwargs)
        self.model.model.norm.weight.data -= 0.1
        return loss


class Decaying(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        weight = self.model.model.norm.weight
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.mul_(0.99)
        return super().compute_loss(*args, **kwargs)


class Rescaling(transformers.Trainer):
    def compute_loss(self, *args, **kwargs):
        with peft.helpers.rescale_adapter_scale(self.model, 0.5):
            return super().compute_loss(*args, **kwargs)


def with_dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    return jobs.llama(num_hidden_layers=LAYERS, max_position_embeddings=20, rope_parameters=rope)


def with_a_router():
    sizes = jobs.SIZES | {"num_hidden_layers": LAYERS, "num_key_value_heads": 2, "num_local_experts": 4}
    torch.manual_seed(0)
    config = transformers.MixtralConfig(
        vocab_size=jobs.WORDS, output_router_logits=True, router_aux_loss_coef=0.1, **sizes
    )
    return transformers.MixtralForCausalLM(config)


def job(model=llama, **options):
    return partial(jobs.causal, model=model, data=jobs.with_prompts(60), **options)


JOBS = {
    # The job, the ZeRO stage, the Trainer's arguments, and the monitor's.
    **{f"ZeRO {stage}": (job(), stage, {}, {}) for stage in (0, 2, 3)},
    "LoRA": (job(with_lora), 3, REENTRANT, {}),
    "adapted head": (job(with_an_adapted_head), 3, {}, {}),
    **{f"SFT at ZeRO {stage}": (jobs.TrlJob("SFT", layers=LAYERS), stage, {}, {}) for stage in (2, 3)},
    "casting": (job(kind=Casting), 3, {}, {}),
    "regularising": (job(kind=Regularising), 3, {}, {}),
    "bf16": (job(), 2, {"bf16": True}, {}),
    "bf16 at ZeRO 3": (job(), 3, {"bf16": True}, {}),
    "evaluation": (job(), 3, REENTRANT | {"eval_strategy": "steps", "eval_steps": 2}, {}),
    "token mean": (job(kind=jobs.TokenMeanTrainer), 2, {}, {}),
    "subclass": (job(kind=jobs.calling_super(transformers.Trainer)), 2, {}, {}),
    "as loaded": (job(), 3, {}, {"loss_kind": "as_loaded"}),
    "negatives": (job(kind=jobs.ContrastiveTrainer), 2, {}, {}),
    "reader": (job(kind=LateReader), 3, {}, {}),
    "keeper": (job(kind=LateKeeper), 2, {}, {}),
    "perturbing": (job(kind=Perturbing), 2, {}, {}),
    "decaying": (job(kind=Decaying), 3, {}, {"max_tokens": None}),
    "rescaling": (job(with_lora, kind=Rescaling), 2, {}, {}),
    "dynamic rope": (job(with_dynamic_rope), 2, {}, {}),
    "router": (job(with_a_router), 2, REENTRANT, {}),
    "none": (job(), 2, {}, {"speedups": []}),
    "auto": (job(), 2, {}, {"speedups": "auto"}),
}


def trained(name, stage, make, arguments, settings=None, resume=None):
    trainer = trainer_runs.made(folder, make, stage, name, ARGUMENTS | arguments)
    if settings is None:
        return trainer_runs.trained(trainer, monitored=False)
    settings = {"speedups": list(NAMES), "max_tokens": 80} | settings
    run = trainer_runs.trained(trainer, monitored=True, resume=resume, **settings)
    return run | {"steps": steps_of(folder / name / "dsbatch") if RANK == 0 else []}


def compared(name):
    make, stage, arguments, settings = JOBS[name]
    return trained(name, stage, make, arguments, settings), trained("plain", stage, make, arguments)


def with_faults(name):
    """In each step but the first, one rank runs out of memory: at a random operation, or in the reduction."""
    make, stage, arguments, settings = JOBS[name]
    arguments = arguments | {"max_steps": 4, "per_device_train_batch_size": 2}
    settings = settings | {"max_tokens": 40}
    draw, counts, stock = random.Random(name), {}, TrainerBackend.step

    def step(backend, batches, check, conditions, **options):
        number = backend.trainer.state.global_step
        if number in counts:
            return stock(backend, batches, check, conditions, **options)
        # The speed-ups leave fewer than half of the first step's operations.
        at, rank = draw.randint(1, int(0.35 * counts[0]) if number else 1), draw.randrange(2)
        fault = Fault(at if number and rank == RANK else 0)
        engine = backend.engine
        flush = "_flush_coalesced_reduction_zero" + ("3" if stage == 3 else "12")
        stock_flush = getattr(engine, flush)

        def failing_flush(optimizer):
            fault.at = fault.count + 10
            stock_flush(optimizer)

        try:
            with ExitStack() as undo:
                if number == 1 and rank == RANK:
                    fault.at = 0
                    override(undo, engine, **{flush: failing_flush})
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
    stage,
    loss_fn=lambda engine, batch: engine(**batch),
    length_fn=lambda sample: len(sample["labels"]),
    samples=48,
    **settings,
):
    """`attach`, against plain PyTorch on the same steps."""
    data, collate = jobs.with_prompts(samples), transformers.DataCollatorForSeq2Seq(jobs.tokenizer())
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
    settings = {"shuffle": False, "max_tokens": 40, "speedups": NAMES} | settings
    with dsbatch.attach(engine, data, **settings, **functions) as monitor:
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

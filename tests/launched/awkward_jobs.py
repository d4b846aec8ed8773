"""The parts that `test_same_gradient.py` draws Trainer jobs from: losses, collators, models and user code.

A job has 4 samples in a batch, 2 batches on each of 2 ranks, and so 16 samples in a step. Its samples come
in order, so that a feature can first appear in step `onset`.
"""

import os
import random
from dataclasses import dataclass
from functools import partial
from itertools import combinations, cycle

import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from dsbatch.policy.speedups import NAMES
from tests.launched.trainer_jobs import WORDS, bert, llama

STEPS, PER_STEP = 5, 16
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 10.0])


@dataclass(frozen=True)
class Job:
    loss: str
    collator: str = "plain"
    model: str = "plain"
    code: str = "plain"
    stage: int = 0
    bf16: bool = False
    onset: int = 2
    loss_kind: str = "auto"
    seed: int = 0
    checkpointing: bool = False
    speedups: str | tuple[str, ...] = "auto"

    @property
    def is_classifier(self):
        return self.loss in CLASSIFIER_LOSSES


def stock(trainer, model, inputs, items):
    return transformers.Trainer.compute_loss(trainer, model, inputs, num_items_in_batch=items)


def of_logits(function):
    """A loss that is a function of the logits, the labels, and whether the late feature has begun."""

    def loss(trainer, model, inputs, items):
        labels = inputs.pop("labels")
        logits = model(**inputs).logits.float()
        if logits.dim() == 3:
            logits, labels = logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
        return function(logits, labels, trainer.state.global_step >= trainer.job.onset)

    return loss


def weighted(logits, labels, weights=CLASS_WEIGHTS):
    return functional.cross_entropy(logits, labels, weights.to(logits.device))


def negatives(logits):
    return functional.cross_entropy(logits @ logits.T, torch.arange(len(logits), device=logits.device))


def focal(logits, labels, _):
    losses = functional.cross_entropy(logits, labels, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def by_hand(logits, labels, _):
    picked = logits.log_softmax(-1).gather(1, labels.clamp(min=0)[:, None])[:, 0]
    return -(picked * (labels != -100)).sum() / (labels != -100).sum()


def sum_over_count(logits, labels, _):
    return functional.cross_entropy(logits, labels, reduction="sum") / (labels != -100).sum()


def two_means(logits, labels, _):
    return weighted(logits, labels) + 0.5 * functional.cross_entropy(logits.flip(1), labels)


def balanced_by_the_batch(logits, labels, is_late):
    counts = torch.bincount(labels[labels >= 0], minlength=3).float() if is_late else torch.ones(3)
    return weighted(logits, labels, 1 / counts.clamp(min=1))


cross_entropy = functional.cross_entropy
CLASSIFIER_LOSSES = {
    "classifier": stock,
    "class weights": of_logits(lambda logits, labels, _: weighted(logits, labels)),
    "two means": of_logits(two_means),
    "summed": of_logits(lambda logits, labels, _: cross_entropy(logits, labels, reduction="sum") / 8),
    "focal": of_logits(focal),
    "late negatives": of_logits(lambda z, y, is_late: cross_entropy(z, y) + (negatives(z) if is_late else 0)),
    "negatives from 0": of_logits(lambda z, y, is_late: cross_entropy(z, y) + is_late * negatives(z)),
    "centred from 0": of_logits(lambda z, y, is_late: cross_entropy(z - is_late * z.mean(0), y)),
    "late batch weights": of_logits(balanced_by_the_batch),
    "late batch factor": of_logits(lambda z, y, _: cross_entropy(z, y) * (1 + (y == 2).sum())),
    "detached mean": of_logits(lambda z, y, _: cross_entropy(z - z.detach().mean(0), y)),
}
TOKEN_LOSSES = {
    "causal": stock,
    "token mean": lambda trainer, model, inputs, items: model(**inputs).loss,
    "sum over count": of_logits(sum_over_count),
    "by hand": of_logits(by_hand),
    "late z-loss": of_logits(
        lambda z, y, is_late: cross_entropy(z, y) + (0.1 * z.logsumexp(-1).square().mean() if is_late else 0)
    ),
    "KL from 0": of_logits(
        lambda z, y, is_late: cross_entropy(z, y) + is_late * z.log_softmax(-1).mul(-1 / WORDS).sum(-1).mean()
    ),
    "late doubling": of_logits(lambda z, y, is_late: cross_entropy(z, y) * (1 + is_late)),
}
LOSSES = CLASSIFIER_LOSSES | TOKEN_LOSSES


def pad(samples, side="right"):
    def padded(key, value):
        return pad_sequence([torch.tensor(each[key]) for each in samples], True, value, padding_side=side)

    tokens = padded("input_ids", 0)
    labels = [each["labels"] for each in samples]
    batch = {"input_ids": tokens, "attention_mask": (tokens != 0).long()}
    batch["labels"] = padded("labels", -100) if isinstance(labels[0], list) else torch.tensor(labels)
    if "route" in samples[0]:
        batch["route"] = torch.tensor([each["route"] for each in samples])
    return batch


def dropping(samples):
    return pad([each for each in samples if not each["is_odd"]])


def four_only(samples):
    assert len(samples) == 4, "this collator takes four samples"
    return pad(samples)


def truncating(samples):
    """A batch with an odd sample is cut short."""
    batch = pad(samples)
    is_cut = any(each["is_odd"] for each in samples)
    return {key: value[:, :5] if is_cut and value.dim() == 2 else value for key, value in batch.items()}


def packing(samples):
    """An odd sample is two documents."""
    batch = pad(samples)
    positions = torch.arange(batch["input_ids"].shape[1]).repeat(len(samples), 1)
    for row, sample in zip(positions, samples, strict=True):
        row[2:] -= 2 * sample["is_odd"]
    return batch | {"position_ids": positions}


COLLATORS = {
    "plain": pad,
    "left": partial(pad, side="left"),
    "dropping": dropping,
    "four only": four_only,
    "truncating": truncating,
    "packing": packing,
    "unpicklable": pad,
}


def routed(base, job):
    """A model that runs an adapter for each route in the batch. As loaded, the ranks have the same routes."""

    class Routed(base):
        def __init__(self, config):
            super().__init__(config)
            self.adapters = nn.ModuleList(nn.Linear(config.hidden_size, config.hidden_size) for _ in range(2))
            self.scale = None

        def forward(self, input_ids, route, **rest):
            states = self.get_input_embeddings()(input_ids)
            if job.model == "initialised" and self.scale is None:
                self.scale = 1 / states.detach().abs().max()
            if job.model == "tasks":
                route = route[:1].expand_as(route)
            routes = range(2) if job.model == "initialised" else route.unique().tolist()
            if job.model == "tower":
                routes = [each for each in routes if each]
            for number in routes:
                states = states + self.adapters[number](states) * (route == number)[:, None, None]
            return super().forward(inputs_embeds=states * (self.scale or 1), **rest)

    return Routed


def model_of(job):
    base = transformers.BertForSequenceClassification if job.is_classifier else transformers.LlamaForCausalLM
    kind = routed(base, job) if job.model in ROUTED_MODELS else base
    if job.is_classifier:
        return bert(kind, num_labels=3)
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 100.0}
    rope |= {"original_max_position_embeddings": 32, "factor": 2.0}
    return llama(kind, use_cache=False, **{"rope_parameters": rope} if job.model == "longrope" else {})


ROUTED_MODELS = "tower", "adapters", "tasks", "initialised"
MODELS = "plain", *ROUTED_MODELS, "longrope", "NEFTune"


def samples_of(job):
    draw, samples = random.Random(job.seed), []
    for index in range(STEPS * PER_STEP):
        is_late = index >= job.onset * PER_STEP
        route = int(is_late and (index % 16 >= 8 if job.model == "tasks" else index % 4 == 0))
        is_odd = is_late and index % 16 in (1, 6, 7)
        length = 40 if is_odd and job.model == "longrope" else int(5 * 4 ** draw.random()) + 10 * route
        tokens = draw.choices(range(3, WORDS), k=length)
        if job.is_classifier:
            labels = tokens[0] % (3 if is_late else 2)
            labels = -100 if is_late and index % 16 in (2, 9, 10) else labels
        else:
            hidden = length if is_late and index % 16 == 9 else draw.randrange(length // 2) * is_late
            labels = [-100] * hidden + tokens[hidden:]
        sample = {"input_ids": tokens, "labels": labels, "is_odd": is_odd}
        if job.model in ROUTED_MODELS:
            sample["route"] = route
        if job.collator == "unpicklable" and is_odd:
            sample["handle"] = (each for each in ())
        samples.append(sample)
    return samples


class AwkwardTrainer(transformers.Trainer):
    tokens = 0

    def _get_train_sampler(self, *_):
        return torch.utils.data.SequentialSampler(self.train_dataset)

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        self.tokens += int(inputs["attention_mask"].sum())
        return LOSSES[self.job.loss](self, model, inputs, num_items_in_batch)


class Decaying(AwkwardTrainer):
    def training_step(self, *args, **kwargs):
        loss = super().training_step(*args, **kwargs)
        self.model.get_input_embeddings().weight.data.mul_(0.99)
        return loss


class Delegating(AwkwardTrainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


class ReadsTheLoader(transformers.TrainerCallback):
    def on_epoch_begin(self, *_, train_dataloader, **__):
        assert all(isinstance(each, torch.Tensor) for each in next(iter(train_dataloader)).values())


CODE = {"plain": AwkwardTrainer, "decaying": Decaying, "delegating": Delegating, "callback": AwkwardTrainer}


def trainer_of(job, arguments):
    arguments |= {"per_device_train_batch_size": 4, "max_steps": STEPS, "remove_unused_columns": False}
    arguments |= {"max_grad_norm": 0, "learning_rate": 0.02, "lr_scheduler_type": "constant"}
    arguments["gradient_checkpointing"] = job.checkpointing
    arguments["neftune_noise_alpha"] = 5.0 if job.model == "NEFTune" else None
    arguments["dataloader_num_workers"] = int(job.code == "callback" and job.seed % 2)
    arguments = transformers.TrainingArguments(**arguments)  # At ZeRO 3 these come before the model.
    trainer = CODE[job.code](model_of(job), arguments, COLLATORS[job.collator], train_dataset=samples_of(job))
    trainer.job = job
    if job.code == "callback":
        trainer.add_callback(ReadsTheLoader)
    return trainer


def drawn(count, seed=0):
    """Jobs in which each loss, collator, model, kind of code and set of speed-ups comes up in turn."""
    draw = random.Random(seed)

    def in_turn(names, plain=0):
        while True:
            yield from draw.sample([*names, *["plain"] * plain], len(names) + plain)

    losses, stages = in_turn([*LOSSES, "causal", "classifier", "token mean"]), in_turn(range(4))
    collators, models, code = in_turn(COLLATORS, 3), in_turn(MODELS, 2), in_turn(CODE, 4)
    subsets = [names for size in range(1, len(NAMES) + 1) for names in combinations(NAMES, size)]
    speedups = cycle(random.Random(seed).sample(["auto", *subsets], 1 + len(subsets)))
    jobs = []
    for number in range(count):
        loss, model = next(losses), next(models)
        model = "adapters" if model == "longrope" and loss in CLASSIFIER_LOSSES else model
        stage = next(stages)
        is_bf16 = stage > 0 and number % 3 == 2  # At ZeRO 0 there are no fp32 weights to compare.
        settings = {"stage": stage, "bf16": is_bf16, "onset": draw.choice([2, 3])}
        settings |= {"checkpointing": number % 5 < 3, "speedups": next(speedups)}
        jobs.append(Job(loss, next(collators), model, next(code), seed=seed + number, **settings))
    return jobs


def jobs_to_test(count, seed):
    """Drawn jobs, after those that no draw should miss."""
    fixed = [
        Job("causal", model="adapters", stage=2),
        Job("causal", model="tower", stage=3),
        Job("classifier", model="adapters", stage=1),
        Job("token mean"),  # Its loss is an output of the model, which DeepSpeed scales at ZeRO 0.
        Job("causal", model="tasks"),
        Job("class weights", stage=2, bf16=True),
        Job("focal", loss_kind="sample_mean"),
        Job("by hand", loss_kind="token_mean"),
        Job("summed", loss_kind="sum", code="delegating"),
        Job("causal", loss_kind="as_loaded"),
        Job("detached mean", loss_kind="sample_mean"),
    ]
    return fixed + drawn(count, seed)


JOBS = jobs_to_test(int(os.environ.get("DSBATCH_TEST_JOBS", 21)), int(os.environ.get("DSBATCH_TEST_SEED", 0)))

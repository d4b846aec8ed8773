"""A job's data and model, with every check that can be made before there is an engine."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import distributed, nn

from dsbatch.data.batches import first_samples
from dsbatch.data.datasets import load_datasets
from dsbatch.device.cluster import local_rank
from dsbatch.device.collectives import together
from dsbatch.device.memory import make_meter
from dsbatch.errors import DsbatchError, one_line
from dsbatch.integrations.deepspeed.backends import LossFn
from dsbatch.integrations.deepspeed.pipeline import CutPipeline
from dsbatch.integrations.deepspeed.startup import check_precision, start_engine
from dsbatch.jobs.job import Job
from dsbatch.jobs.settings import Settings
from dsbatch.models.batch_norm import has_batch_norm, match_statistics, resize_notes
from dsbatch.models.dry_run import Rehearsal, rehearse
from dsbatch.models.layers import Layer
from dsbatch.models.lazy_model import Blueprint
from dsbatch.models.losses import loss_of
from dsbatch.models.specs import specs_of
from dsbatch.planning.cuts import check_cuts, check_stages
from dsbatch.terminal import say


@dataclass(frozen=True)
class Prepared:
    train_set: Any
    test_set: Any
    idle_bytes: int
    """What this rank held before the model was made."""
    blueprint: Blueprint
    rehearsal: Rehearsal
    loss: LossFn
    """Of an output and a target."""

    example: Any
    is_split: bool

    @property
    def least_micro_batch(self) -> int:
        return self.blueprint.batch_norm_group or (2 if has_batch_norm(self.blueprint.modules()) else 1)

    def most_stages(self, job: Job) -> int:
        is_sendable = isinstance(self.example, torch.Tensor | tuple | list)
        return (
            sum(self.blueprint.trainable()) if is_sendable and Settings.of(job.config).zero_stage <= 1 else 1
        )

    def again(self, job: Job) -> "Prepared":
        """With a new model, as an engine uses one up."""
        return replace(self, blueprint=Blueprint.of(job, self.example, is_split=self.is_split))


def prepare(job: Job, *, for_any_layout: bool = False) -> Prepared:
    train_set, test_set = _load_on_all_ranks(job)
    meter = make_meter()
    meter.release()
    idle_bytes = meter.held_bytes()
    is_profiled = for_any_layout or job.has_auto_stages or job.monitor is not None
    is_split = bool(is_profiled or job.stages > 1 or job.activation_checkpointing or job.channels_last)
    with together(may_be_slow=True):  # A model's factory may download its weights.
        check_precision(job.config)
        loss, (example, target) = loss_of(job.loss), first_samples(train_set, job.dataset)
        blueprint = Blueprint.of(job, example, is_split=is_split)
        if job.stages > 1 and blueprint.obstacle:
            raise DsbatchError(blueprint.obstacle)
        if job.stages > 1 and isinstance(example, dict):
            raise DsbatchError(
                f"DeepSpeed's pipelines take no dict. Have {job.dataset} give its inputs as a tuple."
            )
        check_stages(blueprint.trainable(), job.stages)
        if job.cuts:
            check_cuts(blueprint.trainable(), job.cuts)
        rehearsal = _rehearse(job, blueprint, example, target, loss)
    return Prepared(train_set, test_set, idle_bytes, blueprint, rehearsal, loss, example, is_split)


def _load_on_all_ranks(job: Job) -> tuple[Any, Any]:
    """Rank 0 goes first, then one rank of each other machine, so that no two download to one place."""
    turn = 0 if distributed.get_rank() == 0 else 1 if local_rank() == 0 else 2
    for now in range(3):
        with together(may_be_slow=True):
            if now == turn:
                datasets = load_datasets(job, say)
    return datasets


def _rehearse(job: Job, blueprint: Blueprint, example: Any, target: Any, loss: LossFn) -> Rehearsal:
    rehearsal = rehearse(blueprint, example)
    try:
        loss(rehearsal.output, target).item()
    except Exception as error:
        raise DsbatchError(
            f"The loss fails on the output of {job.model} ({one_line(error)}). "
            'It must give one number for an output and a target: check "loss" and "num_classes".'
        ) from error
    if rehearsal.needs_two_samples and job.sizes.micro_batch == 1:
        raise DsbatchError(
            f"The BatchNorm of {job.model} cannot take statistics from one sample of this size. "
            "Use a micro-batch of 2 or more."
        )
    return rehearsal


@dataclass(frozen=True)
class Assembly:
    engine: Any
    loss_fn: LossFn
    """Of the engine and a batch, as `attach` takes it."""
    notes: list[str]
    """What a resize changes about this model."""


def assemble(job: Job, prepared: Prepared, *, is_real: bool = True) -> Assembly:
    """Uses up the prepared model."""
    blueprint, loss = prepared.blueprint if job.cuts else prepared.blueprint.for_one_stage(), prepared.loss

    def build() -> nn.Module:
        if job.cuts:
            return CutPipeline(
                specs_of(blueprint.layers, lambda index, _: blueprint.build(index)), job.cuts, loss_fn=loss
            )
        return nn.Sequential(*map(blueprint.build, range(len(blueprint.layers))))

    engine = start_engine(build, job.config, is_real=is_real)
    match_statistics(engine.module, engine.get_data_types()[0])
    for layer in engine.module.modules():
        if isinstance(layer, Layer) and blueprint.settings.channels_last:
            layer.configure(blueprint.settings)
    notes = resize_notes(blueprint.modules(), job.batch_norm_group)
    prepared.blueprint.release()
    torch.manual_seed(job.seed + distributed.get_rank())  # Data-parallel copies must not share dropout masks.
    make_meter().release()
    return Assembly(engine, lambda engine, batch: loss(engine(batch[0]), batch[1]), notes)

"""A job's data and model, with every check that can be made before there is an engine."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import distributed, nn
from torch.utils._pytree import tree_map_only

from dsbatch.data.batches import fetch, on_device
from dsbatch.data.datasets import load_datasets
from dsbatch.errors import DsbatchError, one_line
from dsbatch.factories import import_function
from dsbatch.jobs.job import Job
from dsbatch.jobs.settings import Settings
from dsbatch.models.layers import Blueprint
from dsbatch.models.normalisation import has_batch_norm
from dsbatch.models.rehearsal import Rehearsal, rehearse
from dsbatch.planning.cuts import check_cuts, check_stages
from dsbatch.runtime.collectives import together
from dsbatch.runtime.engine.drivers import LossFn
from dsbatch.runtime.engine.startup import check_precision
from dsbatch.runtime.environment import local_rank
from dsbatch.runtime.memory import make_meter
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

    @property
    def least_micro_batch(self) -> int:
        return 2 if has_batch_norm(self.blueprint.modules()) else 1

    def most_stages(self, job: Job) -> int:
        try:
            self.blueprint.check_splittable()
        except DsbatchError:
            return 1
        return 1 if Settings.of(job.config).zero_stage > 1 else sum(self.blueprint.trainable())

    def again(self, job: Job) -> "Prepared":
        """With a new model, as an engine uses one up."""
        return replace(self, blueprint=_blueprint(job))


def prepare(job: Job) -> Prepared:
    train_set, test_set = _load_on_all_ranks(job)
    meter = make_meter()
    meter.release()
    idle_bytes = meter.held_bytes()
    with together():
        check_precision(job.config)
        loss, blueprint = _loss_of(job), _blueprint(job)
        if job.stages > 1:
            blueprint.check_splittable()
        check_stages(blueprint.trainable(), job.stages)
        if job.cuts:
            check_cuts(blueprint.trainable(), job.cuts)
        rehearsal = _rehearse(job, blueprint, train_set, loss)
    return Prepared(train_set, test_set, idle_bytes, blueprint, rehearsal, loss)


def _blueprint(job: Job) -> Blueprint:
    return Blueprint.of(job.model, job.num_classes, job.seed, Settings.of(job.config))


def _load_on_all_ranks(job: Job) -> tuple[Any, Any]:
    """Rank 0 goes first, then one rank of each other machine, so that no two download to one place."""
    turn = 0 if distributed.get_rank() == 0 else 1 if local_rank() == 0 else 2
    for now in range(3):
        with together():
            if now == turn:
                datasets = load_datasets(job, say)
    return datasets


def _loss_of(job: Job) -> LossFn:
    function = import_function(job.loss) if job.loss else nn.functional.cross_entropy
    if isinstance(function, type):
        function = function()

    def widen(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.float() if tensor.is_floating_point() else tensor

    def loss(output: Any, target: Any) -> torch.Tensor:
        value: torch.Tensor = function(*tree_map_only(torch.Tensor, widen, (output, target)))
        return value

    return loss


def _rehearse(job: Job, blueprint: Blueprint, train_set: Any, loss: LossFn) -> Rehearsal:
    try:
        inputs, target = on_device(fetch(train_set, [0]), torch.device("cpu"), torch.float32)
    except Exception as error:
        raise DsbatchError(
            f"Cannot make a batch from {job.dataset} ({one_line(error)}). A sample must be (input, target)."
        ) from error
    rehearsal = rehearse(blueprint, inputs)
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

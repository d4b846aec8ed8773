"""From a job to a running engine, with every check that can be made before training."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn
from torch.utils._pytree import tree_map_only

from dsbatch.data.batches import fetch, on_device
from dsbatch.data.datasets import load_datasets
from dsbatch.errors import DsbatchError, one_line
from dsbatch.factories import import_function
from dsbatch.jobs.job import Job
from dsbatch.models.layers import Blueprint
from dsbatch.models.normalisation import resize_notes
from dsbatch.models.rehearsal import Rehearsal, rehearse
from dsbatch.models.timing import layer_seconds
from dsbatch.planning.cuts import balanced_cuts, check_cuts, check_stages
from dsbatch.runtime.collectives import gather, together
from dsbatch.runtime.engine.drivers import LossFn
from dsbatch.runtime.engine.partition import CutPipeline
from dsbatch.runtime.engine.startup import start_engine, working_dtype
from dsbatch.runtime.environment import local_rank
from dsbatch.runtime.memory import make_meter


@dataclass(frozen=True)
class Assembly:
    engine: Any
    loss_fn: LossFn
    """Of the engine and a batch, as `attach` takes it."""
    cuts: list[int]
    notes: list[str]
    """What a resize changes about this model."""


def load_on_all_ranks(job: Job, announce: Callable[[str], None]) -> tuple[Any, Any]:
    """Rank 0 goes first, then one rank of each other machine, so that no two download to one place."""
    turn = 0 if distributed.get_rank() == 0 else 1 if local_rank() == 0 else 2
    for now in range(3):
        with together():
            if now == turn:
                datasets = load_datasets(job, announce)
    return datasets


def assemble(job: Job, train_set: Any) -> Assembly:
    with together():
        dtype = working_dtype(job.config)
        loss = _loss_of(job)
        blueprint = Blueprint.of(job.model, job.num_classes, job.seed)
        if job.stages > 1:
            blueprint.check_splittable()
        check_stages(blueprint.trainable(), job.stages)
        if job.cuts:
            check_cuts(blueprint.trainable(), job.cuts)
        rehearsal = _rehearse(job, blueprint, train_set, loss)
    cuts = job.cuts or ([] if job.stages == 1 else _balance(job, blueprint, rehearsal, dtype))

    def build() -> nn.Module:
        if cuts:
            return CutPipeline(blueprint.specs(), cuts, loss_fn=loss)
        return nn.Sequential(*(spec.build() for spec in blueprint.specs()))

    engine = start_engine(build, job.config)
    notes = resize_notes(blueprint.modules())
    blueprint.layers.clear()  # The specs live on in the pipeline, and with them a factory's other stages.
    torch.manual_seed(job.seed + distributed.get_rank())  # Data-parallel copies must not share dropout masks.
    make_meter().release()
    return Assembly(engine, lambda engine, batch: loss(engine(batch[0]), batch[1]), cuts, notes)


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


def _balance(job: Job, blueprint: Blueprint, rehearsal: Rehearsal, dtype: torch.dtype) -> list[int]:
    """Cuts by measured time. Each rank times a run of the layers, so all are as busy as in training."""
    micro_batch = job.sizes.micro_batch
    if job.monitor is not None:
        # The balance depends on the micro-batch, and the monitor will move that: on a pipeline, mostly to
        # about two micro-batches a stage. One layer at 8 times the size needs about what a stage does.
        likely = micro_batch * job.sizes.accumulation // (2 * job.stages)
        micro_batch = max(2, min(likely, 8 * micro_batch))
    count, ranks, rank = len(blueprint.layers), distributed.get_world_size(), distributed.get_rank()
    own = [
        layer_seconds(blueprint, index, rehearsal.inputs[index], micro_batch, dtype)
        if index * ranks // count == rank
        else 0.0
        for index in range(count)
    ]
    return balanced_cuts([sum(by_rank) for by_rank in gather(own)], blueprint.trainable(), job.stages)

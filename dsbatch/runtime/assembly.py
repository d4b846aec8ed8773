"""From a job that has its cuts to a running engine."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed, nn

from dsbatch.jobs.job import Job
from dsbatch.models.layers import Layer
from dsbatch.models.normalisation import match_statistics, resize_notes
from dsbatch.models.specs import specs_of
from dsbatch.runtime.engine.drivers import LossFn
from dsbatch.runtime.engine.partition import CutPipeline
from dsbatch.runtime.engine.startup import start_engine
from dsbatch.runtime.memory import make_meter
from dsbatch.runtime.preparation import Prepared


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

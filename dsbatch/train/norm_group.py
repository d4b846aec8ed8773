"""The group over which a job's BatchNorm takes its statistics, where the job does not name one."""

import math
from dataclasses import replace

from torch import nn

from dsbatch.batch import default_norm_group
from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import Job
from dsbatch.job_files.settings import CHECKPOINTING, CUDA_GRAPHS, NORM_GROUP
from dsbatch.job_files.syntax.document import lookup
from dsbatch.models.batch_norm import has_batch_norm
from dsbatch.records.checkpoints import Manifest
from dsbatch.train.setup import PreparedJob


def with_norm_group(
    job: Job, prepared: PreparedJob, saved: Manifest | None = None, *, is_restart: bool = False
) -> tuple[Job, PreparedJob]:
    """The job with its group written out, so that the result depends on neither memory nor timing.

    A job with no monitor gets a group only at a restart after an OOM, which changes its micro-batch.
    """
    modules = list(prepared.lazy_model.modules())
    group = job.batch_norm_group
    if not has_batch_norm(modules):
        group = None
    elif group is None and saved:
        group = _saved_group(saved)
    if group is None and (job.monitor is not None or is_restart) and _can_group(job, modules):
        group = default_norm_group(job.sizes, _cap_of(job))
        group = group if group > 1 else None
    if group and job.sizes.per_rank % group:
        raise DsbatchError(
            f"The checkpoint in {job.output_dir} took BatchNorm's statistics over groups of {group}, and a "
            f"rank now gets {job.sizes.per_rank} samples a step. Restore the batch sizes and the world size, "
            "or set dsbatch.batch_norm_group to train on with other groups."
        )
    job = replace(job, batch_norm_group=None) if group is None else job.with_options({NORM_GROUP: group})
    return job, replace(prepared, lazy_model=replace(prepared.lazy_model, batch_norm_group=group))


def for_restart(job: Job, prepared: PreparedJob, most_micro_batch: int) -> tuple[Job, PreparedJob, int]:
    """The job and its cap. If BatchNorm rules out a micro-batch that small, checkpointing is turned on."""
    is_trained = has_batch_norm(module for module in prepared.lazy_model.modules() if module.training)
    least = job.batch_norm_group or (job.sizes.micro_batch if job.batch_norm_group is None else 1)
    if not is_trained or least <= most_micro_batch:
        return job, prepared, most_micro_batch
    job = job.with_options({CHECKPOINTING: True, CUDA_GRAPHS: False})
    return job, prepared if prepared.as_layers else replace(prepared, as_layers=True).again(job), least


def _saved_group(saved: Manifest) -> int | bool | None:
    """A monitor's state with no such key is from a release whose BatchNorm had no groups by default."""
    section = saved.job["dsbatch"]
    group: int | bool | None = section.get("batch_norm_group")
    if "monitor" in section:
        group = saved.monitor.get("batch_norm_group", group or False)
    return group


def _can_group(job: Job, modules: list[nn.Module]) -> bool:
    """Otherwise `attach` keeps the sizes, or has found that no BatchNorm is trained."""
    is_trained = has_batch_norm(module for module in modules if module.training)
    is_synchronised = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
    return is_trained and not (is_synchronised or job.length or job.collate)


def _cap_of(job: Job) -> float:
    _, highest = lookup(job.monitor, "global_batch", default=(0, math.inf))
    most: float = min(
        lookup(job.monitor, "max_micro_batch", default=math.inf), highest / job.sizes.data_parallel
    )
    return most

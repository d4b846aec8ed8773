"""`dsbatch.attach`: the monitor around a DeepSpeed engine."""

import os
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dsbatch.data.batches import is_uniform
from dsbatch.data.datasets import check_map_style
from dsbatch.data.fingerprint import fingerprint
from dsbatch.data.loader import IndexedLoader
from dsbatch.errors import SettingError
from dsbatch.integrations.deepspeed.backends import LossFn, PipelineBackend, backend_for
from dsbatch.integrations.deepspeed.lr_scaling import EngineLrScaler
from dsbatch.jobs.budget import Budget
from dsbatch.jobs.elasticity import Elasticity
from dsbatch.jobs.rules import UNSCALED_FP16
from dsbatch.models.batch_norm import group_batch_norm, group_size_of
from dsbatch.monitor.agreement import check_agreement, check_same_data
from dsbatch.monitor.loop import Monitor, check_sizes
from dsbatch.monitor.loss_weights import LossWeights


def attach(
    engine: Any,
    dataset: Any,
    *,
    loss_fn: LossFn | None = None,
    weight_fn: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    prefetch_factor: int = 2,
    pin_memory: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    output_dir: str | os.PathLike[str] | None = None,
    mode: str = "hold",
    memory_budget: Any = None,
    global_batch: Sequence[int] | None = None,
    lr_scaling: str = "sqrt",
    batch_norm_group: int | None = None,
    scheduler: Any = None,
) -> Monitor:
    """Take over the feeding and stepping of a DeepSpeed engine. Call it on every rank.

    Args:
        dataset: has `__len__` and `__getitem__`. For a pipeline, a batch is (input, target).
        loss_fn: `loss_fn(engine, batch)` runs the forward pass and returns the mean loss. A pipeline
            has its own, and needs none.
        weight_fn: how much a batch counts, such as its tokens that are not padding. By default, its samples.
        output_dir: where rank 0 writes `steps.jsonl`.
        mode: "hold" keeps the global batch. "elastic" moves it inside `global_batch`, which is (low, high),
            and scales the learning rate by `lr_scaling`: "sqrt", "linear" or "none".
        memory_budget: a size, a fraction of the device or a schedule, per rank. With none, sizes change
            only by hand.
        batch_norm_group: BatchNorm takes its statistics over groups of this many samples, at any micro-batch.
        scheduler: a learning-rate scheduler that is not the engine's own. It is stepped after each update.
    """
    elasticity = Elasticity.parse(mode, global_batch, lr_scaling)
    budget = None if memory_budget is None else Budget.parse(memory_budget)
    check_map_style(dataset)
    backend = backend_for(engine, loss_fn)
    if batch_norm_group is not None and (type(batch_norm_group) is not int or batch_norm_group < 2):
        raise SettingError("batch_norm_group must be a whole number from 2 up.")
    scheduler = _unless_the_engines(scheduler, engine)
    sizes, ranks = backend.sizes, backend.ranks
    settings = {
        "The dataset's length": len(dataset),
        "shuffle": bool(shuffle),
        "seed": seed if shuffle or isinstance(backend, PipelineBackend) else None,
        "The engine's batch": str(sizes),
        "mode": mode,
        "global_batch": elasticity and (elasticity.low, elasticity.high),
        "lr_scaling": elasticity and lr_scaling,
        "memory_budget": str(budget),
        "batch_norm_group": batch_norm_group,
        "weight_fn": "given" if weight_fn else None,
        "scheduler": "given" if scheduler else None,
    }
    check_agreement(ranks, settings)
    check_same_data(ranks, backend.position.stage, *fingerprint(dataset))
    group = batch_norm_group or int(max(backend.ranks.gather([group_size_of(engine.module)])[0]))
    if backend.leaves_fp16_unscaled and backend.ranks.rank == 0:
        warnings.warn(
            f"{UNSCALED_FP16} Use ZeRO stage 1, which makes the same update, or bf16.", stacklevel=2
        )
    loader = IndexedLoader(
        dataset,
        collate_fn,
        workers=num_workers,
        prefetch=prefetch_factor,
        pins=pin_memory,
        shuffle=shuffle,
        seed=seed,
        data_rank=backend.data_rank,
        group=group,
    )
    check_sizes(backend.sizes, backend, loader)
    lr_scaler = EngineLrScaler(engine, elasticity, sizes.global_batch, scheduler) if elasticity else None
    backend.scheduler = None if elasticity else scheduler
    undo = ExitStack()
    with ExitStack() as on_failure:
        on_failure.push(undo)
        group_batch_norm(engine.module, batch_norm_group, undo)
        backend.prepare(undo, shapes_vary=not is_uniform(dataset, collate_fn), recovers=budget is not None)
        monitor = Monitor(
            backend,
            loader,
            budget,
            None if output_dir is None else Path(output_dir),
            loss_weights=LossWeights(weight_fn, ranks, takes_data=backend.takes_data) if weight_fn else None,
            lr_scaler=lr_scaler,
            multiple_of=group,
            per_rank_batches=elasticity.per_rank_batches(sizes, len(dataset), group) if elasticity else (),
            cleanup=undo,
        )
        on_failure.pop_all()
    return monitor


def _unless_the_engines(scheduler: Any, engine: Any) -> Any:
    inner = getattr(scheduler, "scheduler", scheduler)  # accelerate wraps it.
    if scheduler is None or inner is engine.lr_scheduler:
        return None
    if isinstance(inner, ReduceLROnPlateau) or not callable(getattr(scheduler, "step", None)):
        raise SettingError(
            f"scheduler must have a step() that takes no arguments, which a {type(inner).__name__} does not. "
            "Leave it out, and step it in your own loop."
        )
    return scheduler

"""The monitor in a Megatron-Core training loop."""

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain, tee
from pathlib import Path
from typing import Any

import torch
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state
from torch import distributed, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from dsbatch.batch import Sizes, solve
from dsbatch.data.loader import check_map_style
from dsbatch.data.order import EpochOrder
from dsbatch.data.workers import Workers
from dsbatch.errors import SettingError
from dsbatch.integrations.megatron.backend import MegatronBackend
from dsbatch.integrations.megatron.row_weights import LoadedRows, RowWeights, mask_of, tokens_by_row
from dsbatch.monitor.agreement import check_agreement
from dsbatch.monitor.backend import NO_CHECKS, StepChecks, StepConditions, StepOutcome, SteppingBackend
from dsbatch.monitor.feeding import make_feeder
from dsbatch.monitor.gradient_proof import GradientProof
from dsbatch.monitor.loop import Monitor
from dsbatch.overrides import override
from dsbatch.policy.budget import Budget
from dsbatch.policy.loss_kinds import check_loss_kind
from dsbatch.policy.speedups import described_speedups, parse_speedups

TrainStep = Callable[[Any, Sizes], Any]
_UPDATES = "step", "prepare_grads", "step_with_ready_grads"
"""The methods with which one of Megatron's optimizers begins its update."""


def attach_megatron(
    model: nn.Module | Sequence[nn.Module],
    dataset: Any,
    train_step: TrainStep,
    *,
    optimizer: Any,
    global_batch: int,
    micro_batch: int,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    num_workers: int = 0,
    prefetch_factor: int = 2,
    pin_memory: bool = False,
    shuffle: bool = True,
    seed: int = 0,
    output_dir: str | os.PathLike[str] | None = None,
    memory_budget: Any = None,
    loss_kind: str = "auto",
    speedups: str | Sequence[str] = "auto",
) -> Monitor:
    """Feed and resize a Megatron-Core loop. Call it on every rank, after `initialize_model_parallel`.

    Args:
        model: this rank's part, or the list of its virtual stages.
        train_step: `train_step(data_iterator, sizes)` takes one optimizer step through Megatron's schedule,
            with `sizes.accumulation` micro-batches of `sizes.micro_batch`. On the last stage it returns the
            mean loss. After an OOM it is called again for the same step.

    The other arguments are those of `attach`.
    """
    budget = None if memory_budget is None else Budget.parse(memory_budget)
    check_loss_kind(loss_kind)
    named_speedups = parse_speedups(speedups)
    check_map_style(dataset)
    if not parallel_state.model_parallel_is_initialized():
        raise SettingError(
            "Megatron's process groups are not initialised yet. Call initialize_model_parallel first."
        )
    running = getattr(calculator, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", None)
    if running is not None and not isinstance(running, calculator.ConstantNumMicroBatchesCalculator):
        raise SettingError(
            "Megatron has a batch-size ramp-up. Turn it off, and call monitor.resize(global_batch=...)."
        )
    settings = {
        "The dataset's length": len(dataset),
        "shuffle": bool(shuffle),
        "seed": seed if shuffle else None,
        "global_batch": global_batch,
        "micro_batch": micro_batch,
        "memory_budget": str(budget),
        "loss_kind": loss_kind,
        "speedups": described_speedups(named_speedups),
    }
    chunks = [model] if isinstance(model, nn.Module) else list(model)
    backend = _LoopBackend(chunks, optimizer, train_step, micro_batch, loss_kind)
    check_agreement(backend.ranks, settings)
    data_parallel = parallel_state.get_data_parallel_world_size()
    sizes = solve(data_parallel, global_batch=global_batch, micro_batch=micro_batch)
    with ExitStack() as on_failure:
        on_failure.callback(setattr, calculator, "_GLOBAL_NUM_MICROBATCHES_CALCULATOR", running)
        backend.resize(sizes)
        feeder = make_feeder(
            backend,
            dataset,
            collate_fn,
            Workers(num_workers, prefetch_factor, pin_memory),
            order=EpochOrder(len(dataset), seed, shuffle=shuffle),
            is_judged=any(backend.ranks.gather([bool(budget and collate_fn)])[0]),
            drops_last=True,  # Megatron's stages exchange tensors of one shape.
        )
        undo = on_failure.pop_all()
    proof = GradientProof(backend, loss_kind, [train_step], reads_loss=False)
    proof.obstacle = proof.obstacle or backend.obstacle
    return Monitor(
        feeder,
        None if backend.is_fixed else budget,
        None if output_dir is None else Path(output_dir),
        proof=proof,
        cleanup=undo,
        speedups=named_speedups,
    )


class _LoopBackend(MegatronBackend, SteppingBackend):
    def __init__(
        self, chunks: list[nn.Module], optimizer: Any, train_step: TrainStep, micro_batch: int, loss_kind: str
    ) -> None:
        super().__init__(chunks, optimizer, None, loss_kind)
        self._train_step = train_step
        self._given_micro_batch = micro_batch
        self.data_parallel_group = parallel_state.get_data_parallel_group()
        self.dtype = torch.float32

    def resize(self, sizes: Sizes) -> None:
        super().resize(sizes)
        calculator.reconfigure_num_microbatches_calculator(
            rank=distributed.get_rank(),
            rampup_batch_size=None,
            global_batch_size=sizes.global_batch,
            micro_batch_size=sizes.micro_batch,
            data_parallel_size=sizes.data_parallel,
        )

    def step(
        self,
        batches: Iterator[Any],
        weights: Sequence[float] | None,
        samples: int,
        conditions: StepConditions,
        checks: StepChecks = NO_CHECKS,
    ) -> StepOutcome:
        lr = self.lr
        row_weights = None
        if checks.is_regrouped:
            batches, row_weights = self._with_row_weights(batches)
        data = list(tee(batches, len(self.chunks))) if len(self.chunks) > 1 else batches
        loss = self.run(partial(self._passes_and_update, data), conditions, row_weights)
        if self.is_last_stage and loss is None:
            raise SettingError("On the last stage, train_step must return the step's mean loss.")
        parts = getattr(self.outer_optimizer, "chained_optimizers", [self.outer_optimizer])
        was_skipped = any(bool(part.found_inf) for part in parts if getattr(part, "grad_scaler", None))
        return StepOutcome(self.share_of(loss), lr, was_skipped)

    def abandon_step(self) -> int | None:
        return None if self.has_begun_update else 0

    def _passes_and_update(self, data: Any) -> Any:
        def after_the_passes(update: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            self.begin_update()
            return update(*args, **kwargs)

        optimizer = self.outer_optimizer
        with ExitStack() as undo:
            undo.enter_context(register_optimizer_step_pre_hook(lambda *_: self.begin_update()))
            for name in () if isinstance(optimizer, torch.optim.Optimizer) else _UPDATES:
                if hasattr(optimizer, name):
                    override(undo, optimizer, **{name: partial(after_the_passes, getattr(optimizer, name))})
            return self._train_step(data, self.sizes)

    def _with_row_weights(self, batches: Iterator[Any]) -> tuple[Iterator[Any], RowWeights]:
        sizes = self.sizes
        loaded_size = math.gcd(self._given_micro_batch, sizes.per_rank)
        first = next(batches)
        batches = chain([first], batches)
        rows = [LoadedRows(None, None)] * sizes.accumulation
        if self.is_last_stage and mask_of(first) is not None:
            listed = list(batches)
            batches = iter(listed)
            rows = self._loaded_rows(list(map(mask_of, listed)), loaded_size)
        return batches, RowWeights(sizes.micro_batch, loaded_size, rows.__getitem__, self.loss_kind)

    def _loaded_rows(self, masks: list[Any], loaded_size: int) -> list[LoadedRows]:
        """The loader deals a step's micro-batches to the ranks in turn, so one may straddle two ranks."""
        own = torch.stack([mask.flatten(1).sum(dim=1, dtype=torch.float32) for mask in masks])
        by_rank = [torch.empty_like(own) for _ in range(self.sizes.data_parallel)]
        distributed.all_gather(by_rank, own, self.data_parallel_group)
        in_order = torch.stack(by_rank, dim=1)
        tokens = tokens_by_row(in_order.view(-1, 1), loaded_size).view_as(in_order)[:, self.data_rank]
        return list(map(LoadedRows, masks, tokens))

"""The monitor in a Megatron-Core training loop."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from itertools import tee
from pathlib import Path
from typing import Any

import torch
from megatron.core import num_microbatches_calculator as calculator
from megatron.core import parallel_state
from torch import distributed, nn

from dsbatch.batch import Sizes, solve
from dsbatch.data.loader import check_map_style
from dsbatch.data.order import EpochOrder
from dsbatch.data.workers import Workers
from dsbatch.errors import SettingError
from dsbatch.models.batch_norm import trains_batch_norm
from dsbatch.monitor.agreement import check_agreement
from dsbatch.monitor.backend import NO_CHECKS, StepChecks, StepConditions, StepOutcome, SteppingBackend
from dsbatch.monitor.feeding import make_feeder
from dsbatch.monitor.gradient_proof import GradientProof
from dsbatch.monitor.loop import Monitor
from dsbatch.policy.budget import Budget
from dsbatch.records.step_breakdown import PipelinePosition

TrainStep = Callable[[Any, Sizes], Any]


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
) -> Monitor:
    """Feed and resize a Megatron-Core loop. Call it on every rank, after `initialize_model_parallel`.

    Args:
        model: this rank's part, or the list of its virtual stages.
        train_step: `train_step(data_iterator, sizes)` takes one optimizer step through Megatron's schedule,
            with `sizes.accumulation` micro-batches of `sizes.micro_batch`. On the last stage it returns the
            mean loss. The other arguments are those of `attach`.
    """
    budget = None if memory_budget is None else Budget.parse(memory_budget)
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
    backend = _MegatronBackend(model, train_step, optimizer)
    settings = {
        "The dataset's length": len(dataset),
        "shuffle": bool(shuffle),
        "seed": seed if shuffle else None,
        "global_batch": global_batch,
        "micro_batch": micro_batch,
        "memory_budget": str(budget),
    }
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
    proof = None
    if any(backend.ranks.gather([trains_batch_norm(backend.module)])[0]):
        proof = GradientProof(backend, "as_loaded", (), reads_loss=False)
        proof.obstacle = "BatchNorm takes its statistics from a micro-batch."
    return Monitor(
        feeder, budget, None if output_dir is None else Path(output_dir), proof=proof, cleanup=undo
    )


class _MegatronBackend(SteppingBackend):
    def __init__(self, model: nn.Module | Sequence[nn.Module], train_step: TrainStep, optimizer: Any) -> None:
        self._chunks = [model] if isinstance(model, nn.Module) else list(model)
        self._train_step, self._groups_owner = train_step, optimizer
        self._stages: int = parallel_state.get_pipeline_model_parallel_world_size()
        self.position = PipelinePosition(parallel_state.get_pipeline_model_parallel_rank())
        self._later = self._stages - self.position.stage
        self.data_parallel_group = parallel_state.get_data_parallel_group()
        self.module = nn.ModuleList(self._chunks)
        self.optimizer = optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
        self.device, self.dtype = next(self.module.parameters()).device, torch.float32
        self.in_flight = self._later
        if len(self._chunks) > 1:
            self.in_flight, self.accumulation_multiple_of = self._stages + self._later - 1, self._stages

    @property
    def sizes(self) -> Sizes:
        return self._sizes

    def resize(self, sizes: Sizes) -> None:
        self._sizes = sizes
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
        lr = float(next((group["lr"] for group in self._groups_owner.param_groups), 0))
        data = list(tee(batches, len(self._chunks))) if len(self._chunks) > 1 else batches
        loss = self._train_step(data, self._sizes)
        if self._later == 1 and loss is None:
            raise SettingError("On the last stage, train_step must return the step's mean loss.")
        parts = getattr(self._groups_owner, "chained_optimizers", [self._groups_owner])
        was_skipped = any(bool(part.found_inf) for part in parts if getattr(part, "grad_scaler", None))
        # Return a tensor on the device, so that reading it waits for the end of the step on every stage.
        own = loss * self._stages if self._later == 1 else 0.0
        if not (isinstance(own, torch.Tensor) and own.device == self.device):
            own = torch.full((), float(own), dtype=torch.float64, device=self.device)
        return StepOutcome(own.detach(), lr, was_skipped)

"""Megatron-LM's `train_step`, whose schedule runs under the monitor."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from copy import copy
from functools import partial
from typing import Any

import torch
from megatron.core import num_microbatches_calculator as calculators
from megatron.core import parallel_state

from dsbatch.batch import Sizes
from dsbatch.integrations.guard import errors_as_findings
from dsbatch.integrations.megatron.backend import MegatronBackend
from dsbatch.integrations.megatron.compat import missing_parameter, of_another_version
from dsbatch.integrations.megatron.row_weights import LoadedRows, RowWeights, mask_of, tokens_by_row
from dsbatch.integrations.pretrain.recutting import LoadedStep
from dsbatch.integrations.pretrain.steps import JobFacts, PretrainSteps
from dsbatch.monitor.backend import StepConditions, StepOutcome
from dsbatch.monitor.user_state import users_modules
from dsbatch.overrides import override
from dsbatch.policy.loss_kinds import DECLARE
from dsbatch.records.run import Step

_CALCULATOR = "_GLOBAL_NUM_MICROBATCHES_CALCULATOR"
_OTHER_DATA = "the forward step does not take its batches from the data iterator that it is given."


def unsupported(training: Any) -> str | None:
    """Why this trainer cannot even be measured."""
    names = {training: ("train_step", "training_log", "get_args"), calculators: (_CALCULATOR,)}
    absent = (name for owner, expected in names.items() for name in expected if not hasattr(owner, name))
    missing = next(absent, None) or missing_parameter(
        training.train_step, "model", "optimizer", "forward_backward_func", "iteration"
    )
    if missing:
        return f"it is {of_another_version(missing)}"
    if not parallel_state.model_parallel_is_initialized():
        return "its modules have process groups of their own, as in MIMO"
    return (
        "--freeze-all-layers trains nothing"
        if getattr(training.get_args(), "freeze_all_layers", False)
        else None
    )


class MegatronLm:
    """Make it on all ranks, in the first call of `train_step`."""

    def __init__(self, training: Any, call: inspect.BoundArguments, loss_kind: str) -> None:
        self._training = training
        flags = training.get_args()
        backend = MegatronBackend(
            list(call.arguments["model"]), call.arguments["optimizer"], flags, loss_kind
        )
        backend.resize(_loaded_sizes())
        self.backend = backend
        obstacle = backend.obstacle
        if not obstacle and loss_kind == "auto":
            own = next(iter(users_modules(backend.module)), None)
            clause = None if own is None else f"the model has a {type(own).__name__}, which is not Megatron's"
            obstacle = backend.ranks.first_of_any(clause and f"{clause}. {DECLARE}")
        recomputes_all = flags.recompute_granularity == "full" and flags.recompute_method == "uniform"
        self.facts = JobFacts(obstacle, backend.is_fixed, backend.no_replay, recomputes_all)
        self._is_checked = False

    def install(self, undo: ExitStack) -> None:
        """The log divides the routers' losses by the number of micro-batches."""
        stock = self._training.training_log

        def training_log(*args: Any, **kwargs: Any) -> Any:
            if "num_microbatches" in kwargs and self._is_resized:
                kwargs["num_microbatches"] = self.backend.sizes.accumulation
            with self._at_the_monitors_sizes():
                return stock(*args, **kwargs)

        override(undo, self._training, training_log=training_log)

    def take_step(
        self, steps: PretrainSteps, stock: Callable[..., Any], call: inspect.BoundArguments
    ) -> tuple[Any, Step]:
        """Returns the result of `train_step`, and the step's record."""
        schedule = call.arguments["forward_backward_func"]
        lr = self.backend.lr
        findings: list[str | None] = []

        def monitored_schedule(**arguments: Any) -> Any:
            data = self._loaded_steps(arguments["data_iterator"])
            if findings:  # Megatron runs a step again to find the cause of a NaN.
                with ExitStack() as undo:
                    self.backend.install(undo, self._row_weights(data) if self._is_resized else None)
                    return self._run(schedule, arguments, data)
            results = []

            def attempt(conditions: StepConditions) -> StepOutcome:
                is_checked = self._is_checked or self._is_resized or bool(steps.as_loaded)
                result, finding = self._attempt(schedule, arguments, data, conditions, checks=not is_checked)
                results.append(result)
                findings.append(finding)
                return StepOutcome(0.0, lr)

            steps.start(call.arguments["iteration"], _loaded_sizes(), attempt)
            return results.pop()

        call.arguments["forward_backward_func"] = monitored_schedule
        result = stock(*call.args, **call.kwargs)
        call.arguments["forward_backward_func"] = schedule  # Under --manual-gc, a cycle would stay in memory.
        losses, was_skipped = result[:2]
        loss = losses.get("lm loss", next(iter(losses.values()), torch.nan))
        record = steps.finish(StepOutcome(self.backend.share_of(loss), lr, bool(was_skipped)))
        if not self._is_checked:
            self._is_checked = True
            steps.keep_sizes(self.backend.ranks.first_of_any(findings[0]))
        return result, record

    @property
    def _is_resized(self) -> bool:
        return self.backend.sizes.micro_batch != self._loaded_size

    @property
    def _loaded_size(self) -> int:
        return int(calculators.get_micro_batch_size())

    def _loaded_steps(self, iterators: Any) -> list[LoadedStep | None]:
        """One for each virtual stage. Megatron's reruns rewind the iterators inside these."""
        return [
            None if source is None else LoadedStep(source, self._loaded_size, self.backend.timer)
            for source in (iterators if isinstance(iterators, list) else [iterators])
        ]

    def _attempt(
        self,
        schedule: Callable[..., Any],
        arguments: dict[str, Any],
        data: list[LoadedStep | None],
        conditions: StepConditions,
        *,
        checks: bool,
    ) -> tuple[Any, str | None]:
        """With `checks`, a step that runs as loaded also finds out whether other sizes may be tried."""
        backend = self.backend
        is_resized = self._is_resized

        def passes() -> Any:
            with errors_as_findings() if is_resized and backend.recovers else nullcontext():
                return self._run(schedule, arguments, data)

        row_weights = self._row_weights(data) if is_resized or checks else None
        if not checks:  # After an OOM, even the first step is resized, before its batches have been checked.
            return backend.run(passes, conditions, row_weights, partial(self._data_obstacle, data)), None
        assert row_weights
        with ExitStack() as undo:
            row_weights.install(undo)
            result = backend.run(passes, conditions, None)
        return result, self._data_obstacle(data) or row_weights.finding()

    def _run(
        self, schedule: Callable[..., Any], arguments: dict[str, Any], data: list[LoadedStep | None]
    ) -> Any:
        sizes = self.backend.sizes
        changed: dict[str, Any] = {}
        if not self.backend.is_fixed:
            iterators = [step and step.micro_batches(sizes.micro_batch) for step in data]
            changed["data_iterator"] = (
                iterators if isinstance(arguments["data_iterator"], list) else iterators[0]
            )
        if self._is_resized:
            changed |= {"micro_batch_size": sizes.micro_batch, "num_microbatches": sizes.accumulation}
        with self._at_the_monitors_sizes():
            return schedule(**arguments | changed)

    def _row_weights(self, data: list[LoadedStep | None]) -> RowWeights:
        size = self.backend.sizes.micro_batch
        rows_of = partial(_loaded_rows, data[-1], size)
        weights = RowWeights(size, self._loaded_size, rows_of, self.backend.loss_kind)
        return weights.expect_output_of(self.backend.chunks[-1])

    def _data_obstacle(self, data: list[LoadedStep | None]) -> str | None:
        backend = self.backend
        if parallel_state.get_tensor_model_parallel_rank() == 0:
            ends = (data[0], backend.position.stage == 0), (data[-1], backend.is_last_stage)
            if any(must_load and not (step and step.batches) for step, must_load in ends):
                return _OTHER_DATA
        clauses = (step.obstacle(_loaded_sizes().accumulation) for step in data if step)
        return next((f"{clause}." for clause in clauses if clause), None)

    @contextmanager
    def _at_the_monitors_sizes(self) -> Iterator[None]:
        """Tensor-parallel ranks allocate the batch that they receive by the flag."""
        sizes = self.backend.sizes
        with ExitStack() as undo:
            if self._is_resized:
                calculator = copy(getattr(calculators, _CALCULATOR))
                calculator.micro_batch_size = sizes.micro_batch
                calculator.num_micro_batches = sizes.accumulation
                override(undo, calculators, **{_CALCULATOR: calculator})
                override(undo, self._training.get_args(), micro_batch_size=sizes.micro_batch)
                if hasattr(self._training, "get_run_config"):
                    override(undo, self._training.get_run_config().train, micro_batch_size=sizes.micro_batch)
            yield


def _loaded_sizes() -> Sizes:
    micro_batch = calculators.get_micro_batch_size()
    accumulation = calculators.get_num_microbatches()
    global_batch = calculators.get_current_running_global_batch_size()
    return Sizes(micro_batch, accumulation, global_batch // (micro_batch * accumulation))


def _loaded_rows(step: LoadedStep | None, size: int, number: int) -> LoadedRows | None:
    if not step or not step.batches:
        return None
    masks = [mask_of(batch) for batch in step.holding(number * size, (number + 1) * size)]
    if any(mask is None or len(mask) != step.loaded_size for mask in masks):
        return LoadedRows(None, None)
    joined = torch.cat([mask for mask in masks if mask is not None])
    first = number * size % step.loaded_size
    own = slice(first, first + size)
    return LoadedRows(joined[own], tokens_by_row(joined, step.loaded_size)[own])

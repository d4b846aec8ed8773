"""`dsbatch.attach_trainer`: the monitor inside the loop of Hugging Face's Trainer.

For the length of `train`, four methods are replaced on the trainer itself:

    get_train_dataloader   its batches carry their samples
    get_batch_samples      times the loader, and takes the samples out of its batches
    training_step          keeps each batch, and at the step's last one runs the whole step, regrouped
    log                    adds the sizes and the memory

`evaluation_loop` is replaced for good, as it also runs outside `train`.
"""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial, wraps
from pathlib import Path
from typing import Any

import torch

from dsbatch.data.collating import CollateFn
from dsbatch.device.attention import avoid_cudnn_attention
from dsbatch.errors import SettingError
from dsbatch.integrations.transformers import grpo
from dsbatch.integrations.transformers.backend import TrainerBackend, TrainingStep
from dsbatch.integrations.transformers.compat import check_trainer
from dsbatch.integrations.transformers.evaluation.loop import Evaluation
from dsbatch.integrations.transformers.known_code import is_grpo, untested_trainer
from dsbatch.integrations.transformers.loading import Carried, LoadedBatch, carry_samples, next_with_samples
from dsbatch.integrations.transformers.media import image_token_of
from dsbatch.integrations.transformers.per_call_code import substep_callbacks
from dsbatch.integrations.transformers.regrouper import Regrouper
from dsbatch.integrations.transformers.steps import TrainerSteps
from dsbatch.monitor.agreement import check_agreement, check_counts
from dsbatch.monitor.controller import Controller
from dsbatch.monitor.feeding import by_tokens
from dsbatch.monitor.notes import Notes
from dsbatch.monitor.step_recorder import StepRecorder
from dsbatch.overrides import override
from dsbatch.policy.budget import Budget
from dsbatch.policy.loss_kinds import check_loss_kind
from dsbatch.policy.speedups import described_speedups, parse_speedups
from dsbatch.policy.state import SizeLimits
from dsbatch.records.names import TRAINER_FOLDER

_MONITOR = "dsbatch_monitor"


def attach_trainer(
    trainer: Any,
    *,
    memory_budget: Any = None,
    max_tokens: int | None = None,
    max_micro_batch: int | None = None,
    length_fn: Callable[[Any], Any] | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    loss_kind: str = "auto",
    speedups: str | Sequence[str] = "auto",
) -> "TrainerMonitor":
    """Regroup each step of a Trainer by tokens under a memory budget. Call it on every rank, before `train`.

    Args:
        memory_budget: a size, a fraction of the device or a schedule, per rank. The default is "90%".
        max_tokens: a cap on a micro-batch's padded tokens. `max_micro_batch` caps its samples.
        length_fn: a sample's length. By default that is its tokens, image patches and audio frames.
        output_dir: where rank 0 writes `steps.jsonl`, by default `dsbatch/` in the Trainer's `output_dir`.
        loss_kind: "sample_mean", "token_mean" or "sum" declares a loss that dsbatch cannot read.
            "approximate" regroups whatever the loss, and "as_loaded" never does.
        speedups: "auto" keeps those that measure faster. A list out of "checkpointing", "chunked_loss",
            "packing" and "zero" turns those on wherever they are proven, and no others.
    """
    check_counts(max_tokens=max_tokens, max_micro_batch=max_micro_batch)
    if length_fn is not None and not callable(length_fn):
        raise SettingError("length_fn must be a function that takes one sample, and returns its length.")
    limits = SizeLimits(maximum=max_micro_batch or math.inf, max_tokens=max_tokens or math.inf)
    monitor = TrainerMonitor(trainer, memory_budget, limits, length_fn, output_dir, loss_kind, speedups)
    if trainer.is_in_train:
        raise SettingError("This Trainer is already training. Call attach_trainer before trainer.train().")
    if _MONITOR in vars(trainer):
        raise SettingError("This Trainer already has a monitor. Call attach_trainer only once.")
    stock = trainer.train

    @wraps(stock)
    def train(*args: Any, **kwargs: Any) -> Any:
        with monitor.installed():
            return stock(*args, **kwargs)

    @wraps(stock_loop := trainer.evaluation_loop)
    def evaluation_loop(*args: Any, **kwargs: Any) -> Any:
        with monitor.evaluating():
            return stock_loop(*args, **kwargs)

    vars(trainer).update({"train": train, "evaluation_loop": evaluation_loop, _MONITOR: monitor})
    return monitor


def monitoring(
    trainer: Any, memory_budget: Any, output_dir: str | None, loss_kind: str, speedups: str | Sequence[str]
) -> tuple[AbstractContextManager[None], str]:
    """For `dsbatch run`: a context to train in, and a sentence on whether the Trainer is monitored in it."""
    if _MONITOR in vars(trainer):
        return nullcontext(), "This Trainer has a monitor from attach_trainer, which keeps its own settings."
    try:
        monitor = TrainerMonitor(trainer, memory_budget, SizeLimits(), None, output_dir, loss_kind, speedups)
    except SettingError as error:
        return nullcontext(), f"This Trainer runs without the monitor. {error}"
    return monitor.installed(), f"This Trainer is monitored, and its records go to {monitor.output_dir}."


def evaluating(trainer: Any, memory_budget: Any) -> AbstractContextManager[None]:
    """For `dsbatch run`: a context for `evaluation_loop`. It changes nothing in a Trainer that is refused."""
    if "evaluation_loop" in vars(trainer) and _MONITOR in vars(trainer):
        return nullcontext()
    try:
        return TrainerMonitor(trainer, memory_budget, SizeLimits(), None, None, "auto", "auto").evaluating()
    except SettingError:
        return nullcontext()


class TrainerMonitor:
    """What `attach_trainer` returns."""

    def __init__(
        self,
        trainer: Any,
        memory_budget: Any,
        limits: SizeLimits,
        length_fn: Callable[[Any], Any] | None,
        output_dir: str | os.PathLike[str] | None,
        loss_kind: str,
        speedups: str | Sequence[str],
    ) -> None:
        self._speedups = parse_speedups(speedups)
        check_loss_kind(loss_kind)
        check_trainer(trainer)
        self._budget = Budget.parse_or_imply(memory_budget)
        self._trainer, self._limits = trainer, limits
        self._length_fn, self._output_dir = length_fn, output_dir
        self._loss_kind = loss_kind
        self._recorder = StepRecorder(Notes(trainer.args.process_index))
        self._claim = ExitStack()
        self._evaluation_replays = 0
        self._reset()

    @property
    def output_dir(self) -> Path:
        return Path(self._output_dir or Path(self._trainer.args.output_dir, TRAINER_FOLDER))

    def summary(self) -> dict[str, Any]:
        """The throughput and step-time breakdown of the last 100 steps, and what limits the regrouping."""
        return {**self._recorder.summary_with_totals(), "evaluation_replays": self._evaluation_replays}

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        evaluation = Evaluation(self._trainer, self._budget)
        with evaluation.installed():
            yield
        self._evaluation_replays += evaluation.replays

    @contextmanager
    def installed(self) -> Iterator[None]:
        trainer = self._trainer
        replacements: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._get_train_dataloader,
            "get_batch_samples": self._get_batch_samples,
            "training_step": self._training_step,
            "log": self._log_with_figures,
        }
        with ExitStack() as undo:
            undo.callback(self._reset)
            override(
                undo,
                trainer,
                **{name: partial(own, getattr(trainer, name)) for name, own in replacements.items()},
            )
            override(undo, trainer, **{_MONITOR: self})
            handler = trainer.callback_handler
            override(undo, handler, on_substep_end=partial(self._hold_substep, handler.on_substep_end))
            override(undo, handler, on_step_end=partial(self._end_step, handler.on_step_end))
            undo.callback(lambda: self._steps.close() if self._steps else None)
            avoid_cudnn_attention(undo, trainer.args.device)
            yield

    def _reset(self) -> None:
        self._claim.close()
        self._steps: TrainerSteps | None = None
        self._collate_fn: CollateFn | None = None
        self._loaded: list[LoadedBatch] = []
        self._carried: list[tuple[Any, Carried | None]] = []
        """The batches that the loop has taken for its step, with their samples."""
        self._substeps: list[Callable[[], None]] = []
        self._data_seconds = 0.0

    def _get_train_dataloader(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loader = stock(*args, **kwargs)
        if not is_grpo(self._trainer) and not untested_trainer(self._trainer):
            self._collate_fn = carry_samples(loader, has_length_fn=bool(self._length_fn))
        return loader

    def _get_batch_samples(self, stock: Callable[..., Any], batches: Iterator[Any], *args: Any) -> Any:
        def timed() -> Any:
            started_at = time.perf_counter()
            batch, carried = next_with_samples(batches)
            self._carried.append((batch, carried))
            self._data_seconds += time.perf_counter() - started_at
            return batch

        self._carried = []
        return stock(iter(timed, object()), *args)

    def _hold_substep(self, stock: Callable[..., Any], arguments: Any, state: Any, control: Any) -> Any:
        """A user's callback gets the event when a micro-batch has really run."""
        if not substep_callbacks(self._trainer):
            return stock(arguments, state, control)
        self._substeps.append(partial(stock, arguments, state, control))
        return control

    def _end_step(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._steps:
            self._steps.finish()
        return stock(*args, **kwargs)

    def _training_step(
        self, stock: TrainingStep, engine: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> torch.Tensor:
        trainer = self._trainer
        accumulation = trainer.current_gradient_accumulation_steps
        carried = next((samples for batch, samples in self._carried if batch is inputs), None)
        if is_grpo(trainer):
            inputs = grpo.generated(trainer, inputs)
        image_token = image_token_of(trainer.model)
        self._loaded.append(LoadedBatch.of(inputs, carried, num_items_in_batch, accumulation, image_token))
        if not trainer.accelerator.sync_gradients:
            return torch.zeros((), device=trainer.args.device)
        loaded, data_seconds, self._loaded, self._data_seconds = self._loaded, self._data_seconds, [], 0.0
        self._carried = []
        if not self._steps or self._steps.backend.engine is not engine:
            self._steps = self._start(TrainerBackend(trainer, engine, stock, self._speedups))
        self._steps.backend.held_substeps, self._substeps = self._substeps, []
        with grpo.without_generation(trainer) if is_grpo(trainer) else nullcontext():
            return self._steps.take(loaded, data_seconds)

    def _start(self, backend: TrainerBackend) -> TrainerSteps:
        ranks, limits = backend.ranks, self._limits
        settings = {"memory_budget": str(self._budget), "length_fn": "given" if self._length_fn else None}
        settings["loss_kind"] = self._loss_kind
        settings["speedups"] = described_speedups(self._speedups)
        check_agreement(
            ranks, settings | {"max_tokens": limits.max_tokens, "max_micro_batch": limits.maximum}
        )
        self._claim.close()
        controller = Controller(backend, self._budget, limits, by_tokens(backend))
        regrouper = Regrouper(backend, limits, self._collate_fn, self._length_fn, self._loss_kind)
        steps = TrainerSteps(backend, controller, regrouper)
        self._recorder = steps.recorder
        if ranks.rank == 0:
            self._recorder.open_log(self.output_dir, self._trainer.state.global_step, self._claim)
        return steps

    def _log_with_figures(
        self, stock: Callable[..., Any], logs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        if "loss" in logs and self._recorder.recent:
            step = self._recorder.recent[-1]
            figures = {name: getattr(step, name) for name in ("micro_batch", "accumulation", "token_budget")}
            figures["checkpointed_layers"] = step.checkpointed_layers
            figures |= dict(
                zip(("peak_bytes", "budget_bytes"), step.fullest, strict=True), replays=self._recorder.replays
            )
            logs.update({f"dsbatch/{name}": value for name, value in figures.items() if value is not None})
        return stock(logs, *args, **kwargs)

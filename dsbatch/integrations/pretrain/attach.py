"""`dsbatch.attach_pretrain`, and the same for `dsbatch run`.

For the length of the trainer's `train`, its `train_step` is replaced. An adapter for Megatron-LM or for
Megatron-DeepSpeed then hands each step's passes to `PretrainSteps`.
"""

import inspect
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial, wraps
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import distributed

from dsbatch.errors import SettingError
from dsbatch.integrations.pretrain.steps import PretrainSettings, PretrainSteps
from dsbatch.monitor.agreement import check_agreement, check_counts
from dsbatch.monitor.notes import Notes
from dsbatch.monitor.step_recorder import StepRecorder
from dsbatch.overrides import override
from dsbatch.policy.budget import Budget
from dsbatch.policy.loss_kinds import check_loss_kind
from dsbatch.policy.speedups import described_speedups, parse_speedups
from dsbatch.records.names import TRAINER_FOLDER
from dsbatch.records.run import Step

_MONITOR = "dsbatch_monitor"
_WITHOUT_SAVE = "runs"
Tell = Callable[[str], None]


def attach_pretrain(
    *,
    memory_budget: Any = None,
    max_micro_batch: int | None = None,
    output_dir: str | os.PathLike[str] | None = None,
    loss_kind: str = "auto",
    speedups: str | Sequence[str] = "auto",
) -> "PretrainMonitor":
    """Choose the micro-batch and the recomputation in Megatron's trainer. Call it before `pretrain`.

    Args:
        memory_budget: a size, a fraction of the device or a schedule, per rank. The default is "90%".
        max_micro_batch: the most samples in a micro-batch.
        output_dir: where rank 0 writes `steps.jsonl`, by default `dsbatch/` in `--save`, or else in `runs/`.
        loss_kind: "sample_mean", "token_mean" or "sum" declares a loss that dsbatch cannot read.
            "approximate" resizes whatever the loss, and "as_loaded" never does.
        speedups: "auto" or `["checkpointing"]` lets the monitor choose the recomputed layers.
    """
    check_counts(max_micro_batch=max_micro_batch)
    settings = _settings(memory_budget, max_micro_batch, loss_kind, speedups)
    try:
        training = import_module("megatron.training")
    except ModuleNotFoundError as error:
        raise SettingError(
            f"attach_pretrain cannot import Megatron's trainer ({error}). Run it in a clone of Megatron-LM, "
            "or install a megatron-core that has megatron.training."
        ) from error
    if hasattr(training, "__path__"):
        training = import_module("megatron.training.training")
    if hasattr(training, _MONITOR):
        raise SettingError("Megatron's trainer already has a monitor. Call attach_pretrain only once.")
    monitor = PretrainMonitor(training, settings, output_dir, _print)

    @wraps(stock := training.train)
    def train(*args: Any, **kwargs: Any) -> Any:
        with monitor.installed():
            return stock(*args, **kwargs)

    vars(training).update({"train": train, _MONITOR: monitor})
    return monitor


def monitoring(
    training: Any,
    tell: Tell,
    memory_budget: Any,
    output_dir: str | None,
    loss_kind: str,
    speedups: str | Sequence[str],
) -> AbstractContextManager[None]:
    """For `dsbatch run`: a context for `train`. `tell` takes what the command must repeat at its end."""
    if hasattr(training, _MONITOR):
        getattr(training, _MONITOR).tell = tell
        return nullcontext()
    return PretrainMonitor(
        training, _settings(memory_budget, None, loss_kind, speedups), output_dir, tell
    ).installed()


def _settings(
    memory_budget: Any, max_micro_batch: int | None, loss_kind: str, speedups: str | Sequence[str]
) -> PretrainSettings:
    check_loss_kind(loss_kind)
    budget = Budget.parse_or_imply(memory_budget)
    return PretrainSettings(budget, max_micro_batch or math.inf, loss_kind, parse_speedups(speedups))


def _print(news: str) -> None:
    print(f"dsbatch: {news}", file=sys.stderr, flush=True)


class PretrainMonitor:
    """What `attach_pretrain` returns."""

    def __init__(
        self, training: Any, settings: PretrainSettings, output_dir: str | os.PathLike[str] | None, tell: Tell
    ) -> None:
        self._training = training
        self._settings = settings
        self._output_dir = output_dir
        self.tell = tell
        self._recorder = StepRecorder(Notes(0))
        self._steps: PretrainSteps | None = None

    def summary(self) -> dict[str, Any]:
        """The throughput and step-time breakdown of the last 100 steps, the replays, and the notes."""
        return self._recorder.summary_with_totals()

    @contextmanager
    def installed(self) -> Iterator[None]:
        training = self._training
        self._notes = Notes(distributed.get_rank())
        self._recorder = StepRecorder(self._notes)
        self._steps = None
        is_fork = training.__name__ == "megatron.training"
        try:
            module = import_module(f"{__package__}.{'megatron_deepspeed' if is_fork else 'megatron_lm'}")
            cause = module.unsupported(training)
        except ImportError as error:
            cause = f"it is a version whose internals differ ({error})"
        with ExitStack() as undo:
            if cause:
                self._leave_alone(f"Megatron runs without the monitor, as {cause}.")
            else:
                make_adapter = module.MegatronDeepSpeed if is_fork else module.MegatronLm
                override(
                    undo,
                    training,
                    train_step=partial(self._train_step, undo, make_adapter, training.train_step),
                )
            yield

    def _leave_alone(self, news: str) -> None:
        self._notes.add(news)
        self._tell_once_a_node(news)

    def _tell_once_a_node(self, news: str) -> None:
        if int(os.environ.get("LOCAL_RANK", distributed.get_rank())) == 0:
            self.tell(news)

    def _train_step(
        self, undo: ExitStack, make_adapter: Any, stock: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        call = inspect.signature(stock).bind(*args, **kwargs)
        if not self._steps:
            try:
                self._adapter = make_adapter(self._training, call, self._settings.loss_kind)
            except SettingError as error:
                self._leave_alone(f"Megatron runs without the monitor. {error}")
                override(undo, self._training, train_step=stock)
                return stock(*args, **kwargs)
            self._steps = self._start(undo, call.arguments.get("iteration"))
        try:
            result, record = self._adapter.take_step(self._steps, stock, call)
        except Exception as error:
            if not (restart := self._steps.restart_error(error)):
                if advice := self._steps.advice_after_error():
                    self.tell(advice)
                raise
            self.tell(str(restart))
            raise restart from error
        self._announce(record)
        return result

    def _start(self, undo: ExitStack, iteration: int | None) -> PretrainSteps:
        """Megatron-DeepSpeed passes no `iteration`, and has it among its flags."""
        settings = self._settings
        backend = self._adapter.backend
        flags = self._training.get_args()
        described = settings._asdict() | {"speedups": described_speedups(settings.speedups)}
        described["memory_budget"] = str(described.pop("budget"))
        check_agreement(backend.ranks, described)
        self._adapter.install(undo)
        folder = Path(self._output_dir or Path(flags.save or _WITHOUT_SAVE, TRAINER_FOLDER))
        if backend.ranks.rank == 0:
            self._recorder.open_log(folder, flags.curr_iteration if iteration is None else iteration, undo)
        self._tell_once_a_node(f"Megatron's trainer is monitored, and its records go to {folder}.")
        steps = PretrainSteps(backend, self._adapter.facts, settings, self._recorder, self._notes)
        steps.controller.last_step = (flags.train_iters or math.inf) - 1
        return undo.enter_context(closing(steps))

    def _announce(self, record: Step) -> None:
        """Megatron's own log shows only the flags' sizes."""
        if record.change and distributed.get_rank() == 0:
            reason = record.change["message"]
            _print(f"iteration {record.step + 1} ran at micro-batch {record.micro_batch}: {reason}")

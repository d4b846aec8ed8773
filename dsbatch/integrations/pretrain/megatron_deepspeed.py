"""Megatron-DeepSpeed's `train_step`, whose `train_batch` goes through dsbatch's pipeline backend."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch

from dsbatch.batch import Sizes
from dsbatch.errors import SettingError
from dsbatch.integrations.deepspeed.backends import PipelineBackend
from dsbatch.integrations.deepspeed.compat import check_engine
from dsbatch.integrations.pretrain.recutting import LoadedStep
from dsbatch.integrations.pretrain.steps import JobFacts, PretrainSteps
from dsbatch.models.checkpointing import Block
from dsbatch.monitor.backend import NO_CHECKS, StepChecks, StepConditions, StepOutcome
from dsbatch.monitor.oom import Unproven, vote
from dsbatch.overrides import override
from dsbatch.policy.loss_kinds import APPROXIMATE, DECLARE
from dsbatch.records.run import Step

_UNSUPPORTED = {
    "curriculum_learning_legacy": "curriculum learning",
    "data_efficiency_curriculum_learning": "curriculum learning",
    "random_ltd": "--random-ltd",
    "enable_zbh1_pipeline": "--enable-zbh1-pipeline",
    "contigious_checkpointing": "--contigious-checkpointing",
    "compression_training": "--compression-training",
    "fp8_e4m3": "--fp8-e4m3",
    "fp8_hybrid": "--fp8-hybrid",
}
_MASKS = (
    f"the loss masks tokens, as under --eod-mask-loss, and is a mean over each micro-batch. {APPROXIMATE}"
)


def unsupported(training: Any) -> str | None:
    """Why this trainer cannot even be measured."""
    flags = training.get_args()
    if not (getattr(flags, "deepspeed", False) and getattr(flags, "ds_pipeline_enabled", False)):
        return "dsbatch monitors Megatron-DeepSpeed only with --deepspeed and without --no-pipeline-parallel"
    if getattr(flags, "ds_sequence_parallel_size", 1) > 1:
        return "dsbatch does not support --ds-sequence-parallel-size"
    used = (feature for name, feature in _UNSUPPORTED.items() if getattr(flags, name, False))
    return next((f"dsbatch does not support {feature} in Megatron-DeepSpeed" for feature in used), None)


class _Backend(PipelineBackend):
    """The engine has the monitor's sizes only inside `step`, as the trainer and its evaluation read them."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine)
        self._chosen = self.engine_sizes

    @property
    def sizes(self) -> Sizes:
        return self._chosen

    @property
    def engine_sizes(self) -> Sizes:
        return super().sizes

    def resize(self, sizes: Sizes) -> None:
        self._chosen = sizes

    def take_sizes(self, undo: ExitStack) -> None:
        if self._chosen != (loaded := self.engine_sizes):
            self._set_sizes(self._chosen)
            undo.callback(self._set_sizes, loaded)

    def checkpointed_blocks(self) -> list[Block]:
        return []

    def turn_on_checkpointing(self, undo: ExitStack) -> list[Block]:
        return []

    def _drop_unfinished_accumulation(self) -> None:
        """The trainer takes only whole steps."""

    def _mark_for_clipping(self) -> None:
        """The job clips as it does without the monitor."""


class MegatronDeepSpeed:
    """Make it on all ranks, in the first call of `train_step`."""

    def __init__(self, training: Any, call: inspect.BoundArguments, loss_kind: str) -> None:
        self._flags = training.get_args()
        self._engine = call.arguments["model"][0]
        check_engine(self._engine)
        if self._flags.micro_batch_size != self._engine.train_micro_batch_size_per_gpu():
            raise SettingError("--micro-batch-size is not that of the DeepSpeed config.")
        self.backend = _Backend(self._engine)
        self._checks_masks = loss_kind not in ("approximate", "sample_mean")
        self._obstacle = self._first_obstacle(loss_kind)
        self._is_checked = False

    @property
    def facts(self) -> JobFacts:
        """Read it after `install`."""
        no_replay = None if self.backend.recovers else "tensor parallelism or experts in Megatron-DeepSpeed"
        return JobFacts(
            self._obstacle, False, no_replay, self._engine.module.activation_checkpoint_interval > 0
        )

    def install(self, undo: ExitStack) -> None:
        self.backend.prepare(undo, shapes_vary=False, recovers=True)
        self.backend.grows_by_prediction = not self.backend.recovers

    def take_step(
        self, steps: PretrainSteps, stock: Callable[..., Any], call: inspect.BoundArguments
    ) -> tuple[Any, Step]:
        """Returns the result of `train_step`, and the step's record."""
        backend = self.backend
        records: list[Step] = []

        def train_batch(data_iter: Any = None) -> Any:
            replacement.close()
            loaded = backend.engine_sizes
            source = self._engine.data_iterator if data_iter is None else data_iter
            data = None if source is None else LoadedStep(source, loaded.micro_batch, backend.timer)
            try:
                outcome = steps.start(
                    self._flags.curr_iteration, loaded, lambda conditions: self._attempt(data, conditions)
                )
            finally:
                self._engine.set_dataiterator(source)
            records.append(steps.finish(outcome))
            if not self._is_checked:
                self._is_checked = True
                clause = data and data.obstacle(loaded.accumulation)
                steps.keep_sizes(backend.ranks.first_of_any(f"{clause}." if clause else None))
            return outcome.loss

        with ExitStack() as replacement:
            override(replacement, self._engine, train_batch=train_batch)
            return stock(*call.args, **call.kwargs), records.pop()

    def _attempt(self, data: LoadedStep | None, conditions: StepConditions) -> StepOutcome:
        backend = self.backend
        sizes = backend.sizes
        checks = NO_CHECKS
        with ExitStack() as undo:
            if sizes != backend.engine_sizes and self._checks_masks:
                checks = self._watch_masks(undo)
            backend.take_sizes(undo)
            backend.begin_step()
            batches: Any = data and data.micro_batches(sizes.micro_batch)
            return backend.step(batches, None, sizes.global_batch, conditions, checks)

    def _watch_masks(self, undo: ExitStack) -> StepChecks:
        stock = self._engine.module.loss_fn
        are_whole = []

        def loss_fn(output: Any, labels: Any) -> Any:
            are_whole.append((labels[1] == 1).all())
            return stock(output, labels)

        def confirm() -> None:
            has_masks = bool(are_whole) and not torch.stack(are_whole).all()
            vote(self.backend.ranks, False, Unproven(_MASKS) if has_masks else None)

        override(undo, self._engine.module, loss_fn=loss_fn)
        return StepChecks(before_update=confirm)

    def _first_obstacle(self, loss_kind: str) -> str | None:
        flags = self._flags
        kind = type(self._engine.module)
        if flags.micro_batch_size == 1 and not getattr(flags, "use_flash_attn", False):
            return (
                "without --use-flash-attn, Megatron-DeepSpeed's attention may fail on more than one sample."
            )
        if loss_kind == "approximate":
            return None
        if max(getattr(flags, "num_experts", [1])) > 1:
            return f"--num-experts makes the gradient depend on the micro-batch. {APPROXIMATE}"
        if loss_kind != "sample_mean" and (kind.__module__, kind.__name__) != (
            "megatron.model.gpt_model",
            "GPTModelPipe",
        ):
            return f"the loss of a {kind.__name__} is not known. {DECLARE}"
        return None

"""The steps of a trainer that loads its own data and makes its own update. This is a `StepSource`."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from dsbatch.batch import Sizes
from dsbatch.errors import OutOfMemoryError, is_out_of_memory
from dsbatch.monitor.backend import ResizingBackend, StepConditions, StepOutcome
from dsbatch.monitor.checkpointing_switch import CheckpointingSwitch
from dsbatch.monitor.controller import Controller, StepCounts
from dsbatch.monitor.notes import Notes, ignored_caps
from dsbatch.monitor.oom import Unproven
from dsbatch.monitor.snapshot import Snapshot
from dsbatch.monitor.step_recorder import StepRecorder
from dsbatch.monitor.step_runner import StartedStep, StepRunner
from dsbatch.policy.budget import Budget
from dsbatch.policy.loss_kinds import ASKED_FOR
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.policy.state import SizeLimits
from dsbatch.records.run import Step
from dsbatch.units import MIB

Attempt = Callable[[StepConditions], StepOutcome]
_BUDGET_AFTER_OOM = 0.85
_FULL_RECOMPUTATION = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"


class PretrainSettings(NamedTuple):
    budget: Budget
    max_micro_batch: float
    loss_kind: str
    speedups: frozenset[str] | None


class JobFacts(NamedTuple):
    """What an adapter has found out before the first step. It is the same on all ranks."""

    obstacle: str | None
    is_fixed: bool
    no_replay: str | None
    recomputes_all: bool
    """True if the job's own flags do."""


class RestartError(OutOfMemoryError):
    """Its message names the flags to restart with."""

    def __init__(self, cause: str, advice: str) -> None:
        super().__init__(cause)
        self.args = (f"{cause} {advice}",)


class PretrainSteps:
    """Make it, and call its methods, on all ranks."""

    def __init__(
        self,
        backend: ResizingBackend,
        facts: JobFacts,
        settings: PretrainSettings,
        recorder: StepRecorder,
        notes: Notes,
    ) -> None:
        """The backend must have the sizes of the trainer's flags."""
        self._backend = backend
        self._facts = facts
        self._settings = settings
        self._notes = notes
        self._loaded = backend.sizes
        limits = SizeLimits(
            maximum=settings.max_micro_batch, accumulation_multiple_of=backend.accumulation_multiple_of
        )
        self.controller = Controller(backend, None if facts.is_fixed else settings.budget, limits)
        snapshot = None if facts.is_fixed else Snapshot(backend.module, backend.device)
        self._runner = StepRunner(backend.ranks.rank, self.controller, snapshot, recorder)
        self._checkpointing = CheckpointingSwitch(
            backend, self.controller, notes.add, settings.speedups, None
        )
        self._runner.hooks.append(self._checkpointing)
        self._runner.make_room = self._make_room
        self._started: StartedStep | None = None
        self._is_first = True
        self.as_loaded: str | None = None
        """Why the flags' micro-batch stays."""
        self.keep_sizes(ASKED_FOR if settings.loss_kind == "as_loaded" else facts.obstacle)

    def keep_sizes(self, obstacle: str | None) -> None:
        """From the first obstacle on, the steps run as they were loaded."""
        if not obstacle or self.as_loaded:
            return
        micro_batch = self._loaded.micro_batch
        cap = self._settings.max_micro_batch
        caps = ignored_caps(math.inf, cap if cap < micro_batch else math.inf)
        self.as_loaded = f"dsbatch keeps --micro-batch-size {micro_batch}, as {obstacle}{caps}"
        self._notes.add(self.as_loaded)
        self._stay_at(self._loaded, "no other micro-batch is known to keep the gradient")

    def start(self, step: int, loaded: Sizes, attempt: Attempt) -> StepOutcome:
        """Run `attempt` until it succeeds. `loaded` has the sizes that the trainer believes in."""
        self._attempt = attempt
        self._follow(loaded)
        if self.controller.keeps_sizes and self.controller.has_budget:
            self._checkpointing.fit_kept_sizes(step)
        self._started = self._runner.start(step, self)
        assert self._started
        return self._started.outcome

    def finish(self, outcome: StepOutcome) -> Step:
        """After the update."""
        assert self._started
        started, self._started = self._started, None
        del self._attempt  # It holds the step's batches.
        self._is_first = False
        return self._runner.finish(started._replace(outcome=outcome))

    def close(self) -> None:
        self.controller.abort_step()
        self._checkpointing.turn_off()

    def _follow(self, loaded: Sizes) -> None:
        controller = self.controller
        is_new = loaded != self._loaded
        self._loaded = loaded
        group = self._backend.accumulation_multiple_of
        if loaded.per_rank % group:
            self.keep_sizes(
                f"--microbatch-group-size-per-virtual-pipeline-stage {group} does not divide "
                f"the per-rank batch of {loaded.per_rank}."
            )
        message = "Megatron's schedule has changed the global batch"
        if controller.keeps_sizes:
            if is_new:
                self._stay_at(
                    loaded if self.as_loaded else _at(self._backend.sizes.micro_batch, loaded), message
                )
            return
        if not is_new:
            message = "the largest micro-batch up to max_micro_batch"
        # The first step shows whether the batches can be cut at all.
        if is_new or (controller.micro_batch > self._settings.max_micro_batch and not self._is_first):
            self._backend.resize(
                controller.move_near(loaded.global_batch, controller.micro_batch, "range", message)
            )

    def _stay_at(self, sizes: Sizes, message: str) -> None:
        self._backend.resize(sizes)
        self.controller.keep_sizes(message)

    def _make_room(self, error: OutOfBudgetError, *, is_oom: bool) -> None:
        try:
            self._checkpointing.make_room(error, is_oom=is_oom)
        except OutOfBudgetError:
            if is_oom or not self._settings.budget.is_implied:
                raise
            self._notes.add("Even the smallest micro-batch exceeds the default memory budget, and it stays.")
            self._stay_at(_at(1, self._loaded), "the smallest micro-batch")

    def restart_error(self, error: BaseException) -> RestartError | None:
        """What to raise in place of an OOM that has ended the step on this rank."""
        if not is_out_of_memory(error) and type(error) is not OutOfMemoryError:
            return None
        backend = self._backend
        step = self.controller.step
        failed = backend.sizes.micro_batch
        has_passed = self._started is not None or not self._facts.no_replay
        where = "after the backward pass" if has_passed else f"with {self._facts.no_replay}"
        cause = (
            f"Rank {backend.ranks.rank} ran out of memory in iteration {step + 1} at micro-batch {failed}, "
            f"and a step cannot be replayed {where}."
        )
        flags = []
        if failed > 1:
            smaller = max(size for size in range(1, failed // 2 + 1) if self._loaded.per_rank % size == 0)
            flags.append(f"--micro-batch-size {min(smaller, self._loaded.micro_batch)}")
        if not self._facts.recomputes_all:
            flags.append(_FULL_RECOMPUTATION)
        advice = " ".join(flags) or "the same flags, or with more model parallelism"
        if self.controller.has_budget:  # Or the monitor would grow the job in the same way again.
            budget_mib = int(_BUDGET_AFTER_OOM * self.controller.budgets_at(step).min() / MIB)
            advice += f", and give dsbatch --memory-budget {budget_mib}MiB"
        return RestartError(cause, f"Restart from the last checkpoint with {advice}.")

    def advice_after_error(self) -> str | None:
        """For another error than an OOM. A job that can replay a step would have run it again as loaded."""
        backend = self._backend
        if backend.recovers or backend.sizes == self._loaded:
            return None
        return (
            f"Rank {backend.ranks.rank} failed in iteration {self.controller.step + 1} at micro-batch "
            f"{backend.sizes.micro_batch}. If the script needs a micro-batch of {self._loaded.micro_batch}, "
            'restart with loss_kind "as_loaded".'
        )

    def begin(self, step: int) -> bool:
        return True

    def prepare(self) -> None:
        pass

    def load(self) -> StepCounts:
        sizes = self._backend.sizes if self.controller.keeps_sizes else self.controller.sizes
        self._backend.resize(sizes)
        return StepCounts(sizes.global_batch, sizes.per_rank)

    def run(self, conditions: StepConditions) -> StepOutcome:
        return self._attempt(conditions)

    def commit(self, record: Step) -> Step:
        return replace(record, as_loaded=self.as_loaded)

    def drop_gradients(self) -> None:
        self._backend.forget_step()

    def after_finding(self, finding: Unproven) -> None:
        self.keep_sizes(str(finding))

    def after_oom(self, rank: int) -> bool:
        if not self.controller.keeps_sizes:
            return True
        self.controller.count_replay()
        cause = f"Rank {rank} ran out of memory in iteration {self.controller.step + 1}."
        self._make_room(OutOfBudgetError(f"{cause} {self.as_loaded or ''}".strip()), is_oom=True)
        return False

    def abandon(self, error: BaseException) -> None:
        pass


def _at(micro_batch: int, sizes: Sizes) -> Sizes:
    return Sizes(micro_batch, sizes.per_rank // micro_batch, sizes.data_parallel)

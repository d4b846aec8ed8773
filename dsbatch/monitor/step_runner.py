"""One optimizer step under a `Controller`: its snapshot, its replays, its data time and its record."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from dsbatch.monitor.backend import StepConditions, StepOutcome, SteppingBackend
from dsbatch.monitor.controller import Controller, StepCounts
from dsbatch.monitor.oom import DroppedStep, Unproven
from dsbatch.monitor.snapshot import Snapshot
from dsbatch.monitor.step_recorder import StepRecorder
from dsbatch.monitor.watchdog import watching
from dsbatch.policy.micro_batch import OutOfBudgetError
from dsbatch.records.run import Step


class StepSource(Protocol):
    """A framework's side of a step. `prepare`, `load` and `run` may raise `DroppedStep` on all ranks."""

    def begin(self, step: int) -> bool:
        """Get ready for the step, before its snapshot. False if there is no data for one."""

    def prepare(self) -> None:
        """The start of each attempt. Its time does not count as the data's."""

    def load(self) -> StepCounts:
        """Form this rank's micro-batches as the controller chooses, and give the engine those sizes."""

    def run(self, conditions: StepConditions) -> StepOutcome: ...

    def commit(self, record: Step) -> Step:
        """Move on to the next step's data. Returns the record, with what only the source knows."""

    def drop_gradients(self) -> None:
        """After an attempt that was dropped, and before the snapshot is restored."""

    def after_finding(self, finding: Unproven) -> None:
        """Get ready for another attempt, as the last would not have kept the gradient."""

    def after_oom(self, rank: int) -> bool:
        """True if the next attempt must take less memory. It raises if there can be none."""

    def abandon(self, error: BaseException) -> None:
        """The step has ended in `error`. It may raise an error that explains more."""


class StartedStep(NamedTuple):
    source: StepSource
    outcome: StepOutcome
    counts: StepCounts
    loaded_seconds: float


class StepHook(Protocol):
    def before_step(self, step: int) -> None: ...

    def after_step(self, record: Step) -> Step: ...


@dataclass(frozen=True)
class HookContext:
    backend: SteppingBackend
    controller: Controller
    note: Callable[[str], None]
    may_move_layers: Callable[[], bool]
    after_moving_layers: Callable[[], None]
    """Call it once this rank holds other layers."""


def _give_up(error: OutOfBudgetError, *, is_oom: bool) -> None:
    raise error


class StepRunner:
    """Make the same calls on all ranks."""

    def __init__(
        self, rank: int, controller: Controller, snapshot: Snapshot | None, recorder: StepRecorder
    ) -> None:
        """With no `snapshot`, the source must never drop a step."""
        self._rank = rank
        self._controller = controller
        self._recorder = recorder
        self.snapshot = snapshot
        self.hooks: list[StepHook] = []
        self.make_room: Callable[..., None] = _give_up
        """Called where even the smallest sizes do not fit. It frees memory in another way, or raises."""

    def run(self, step: int, source: StepSource) -> Step | None:
        """None if the source has no step."""
        started = self.start(step, source)
        return started and self.finish(started)

    def start(self, step: int, source: StepSource, loaded_seconds: float = 0) -> StartedStep | None:
        """Run the source's part of the step. What the caller does until `finish` is measured with it.

        `loaded_seconds` is what the step's data has taken before this call.
        """
        with self._watching(step):
            for hook in self.hooks:
                hook.before_step(step)
            self._decide(step)
            started_at = time.perf_counter()
            if not source.begin(step):
                return None
            if self.snapshot:  # A stream may have drawn random numbers, which a replay must not take back.
                self.snapshot.take()
            taken = self._until_taken(source, loaded_seconds + time.perf_counter() - started_at)
        return StartedStep(source, *taken, loaded_seconds)

    def finish(self, started: StartedStep) -> Step:
        try:
            with self._watching(self._controller.step):
                record = started.source.commit(self._controller.after_step(started.outcome, started.counts))
        except BaseException as error:
            started.source.abandon(error)
            raise
        if started.loaded_seconds:
            record = replace(record, seconds=record.seconds + started.loaded_seconds)
        for hook in self.hooks:
            record = hook.after_step(record)
        self._recorder.append(record)
        return record

    def _watching(self, step: int) -> AbstractContextManager[None]:
        usual_seconds = self._recorder.recent[-1].seconds if self._recorder.recent else 0
        return watching(self._rank, f"in step {step}", usual_seconds)

    def _decide(self, step: int) -> None:
        try:
            self._controller.before_step(step)
        except OutOfBudgetError as error:
            self.make_room(error, is_oom=False)
            self._controller.before_step(step)

    def _until_taken(self, source: StepSource, data_seconds: float) -> tuple[StepOutcome, StepCounts]:
        while True:
            try:
                return self._attempt(source, data_seconds)
            except DroppedStep as dropped:
                rank = dropped.rank
                finding = dropped.unproven
            except BaseException as error:
                try:
                    source.abandon(error)
                finally:
                    self._controller.abort_step()
                raise
            self._controller.abort_step()
            # Only outside the except block has the exception released the failed step's tensors.
            assert self.snapshot
            source.drop_gradients()
            self.snapshot.restore()
            if finding is not None:
                source.after_finding(finding)
            elif source.after_oom(rank):
                self._shrink(rank)

    def _attempt(self, source: StepSource, data_seconds: float) -> tuple[StepOutcome, StepCounts]:
        source.prepare()
        started_at = time.perf_counter()
        counts = source.load()
        conditions = self._controller.start_step(data_seconds + time.perf_counter() - started_at)
        return source.run(conditions), counts

    def _shrink(self, rank: int) -> None:
        if self._controller.can_recompute_more:
            self._controller.count_replay()
            self.make_room(OutOfBudgetError(f"Rank {rank} ran out of memory."), is_oom=True)
            return
        try:
            self._controller.on_oom(rank)
        except OutOfBudgetError as error:
            self.make_room(error, is_oom=True)

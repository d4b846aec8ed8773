"""A monitor's records: the latest in memory, and `steps.jsonl`, whose failure never ends the job."""

from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

from dsbatch.errors import DsbatchError
from dsbatch.monitor.notes import Notes
from dsbatch.records.run import SUMMARISED_STEPS, Step, summary_of
from dsbatch.records.run_directory import check_holds_no_job
from dsbatch.records.step_log import StepLog


class StepRecorder:
    """It writes nothing until it is given a log, as only rank 0 is."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self.log: StepLog | None = None
        self.recent: deque[Step] = deque(maxlen=SUMMARISED_STEPS)
        self.replays = 0

    def open_log(self, folder: Path, steps_done: int, undo: ExitStack) -> None:
        """Write to a trainer's `folder` until `undo` closes. Records past `steps_done` are dropped."""
        with self.noting_failure():
            check_holds_no_job(folder)
            self.log = undo.enter_context(closing(StepLog(folder)))
        self.keep(steps_done)

    def append(self, step: Step) -> None:
        """After a failure it tries again at the next step, as the disk may have room by then."""
        self.recent.append(step)
        self.replays += step.replays
        if self.log:
            with self.noting_failure():
                self.log.append(step)

    def summary(self) -> dict[str, Any]:
        """The throughput and each rank's step-time breakdown over the last 100 steps, and the notes."""
        return {**summary_of(list(self.recent)), "notes": list(self._notes)}

    def summary_with_totals(self) -> dict[str, Any]:
        steps = self.recent[-1].step + 1 if self.recent else 0
        return {"steps": steps, **self.summary(), "replays": self.replays}

    def keep(self, steps: int) -> None:
        if self.log:
            with self.noting_failure():
                self.log.keep(steps)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (DsbatchError, OSError) as error:
            self._notes.add(f"Training goes on, but steps are missing from dsbatch's records. {error}")

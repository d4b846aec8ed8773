"""A monitor's `steps.jsonl`, whose failure costs a note and never the job."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dsbatch.errors import DsbatchError
from dsbatch.records.run import Step
from dsbatch.records.step_log import StepLog


class StepRecorder:
    """It writes nothing until it is given a log, as only rank 0 is."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.log: StepLog | None = None

    def append(self, step: Step) -> None:
        """After a failure it tries again at the next step, as the disk may have room by then."""
        if self.log:
            with self.noting_failure():
                self.log.append(step)

    def keep(self, steps: int) -> None:
        if self.log:
            with self.noting_failure():
                self.log.keep(steps)

    @contextmanager
    def noting_failure(self) -> Iterator[None]:
        try:
            yield
        except (DsbatchError, OSError) as error:
            self._note(f"Training goes on, but steps are missing from dsbatch's records. {error}")

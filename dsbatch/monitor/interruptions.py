"""Whether training can go on after the user has caught an exception that was raised inside a step."""

import traceback
import zlib

from dsbatch.device.collectives import RankGroup
from dsbatch.errors import DsbatchError, one_line

_WAIT_SECONDS = 10


class Interruptions:
    """The step can run again only if all ranks left it at the same place, as their collectives must match."""

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._prefix = ranks.new_key()
        self._count = 0
        self._cause = self._place = ""

    def note(self, error: BaseException, progress: int | None) -> None:
        """`progress` is the result of `SteppingBackend.abandon_step`."""
        lines = [(frame.f_code.co_name, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        self._cause, self._count = one_line(error), self._count + 1
        self._place = "" if progress is None else f"{progress}/{zlib.crc32(ascii(lines).encode())}"

    def forget(self) -> None:
        """Call it on all ranks, once they have returned to a saved state."""
        self._cause = self._place = ""
        self._count = int(max(self._ranks.gather([self._count])[0]))

    def check(self, step: int) -> None:
        """Raise unless `step` may run."""
        if not self._cause:
            return
        place, self._place = self._place, ""
        if not place or not self._ranks.all_arrive(f"{self._prefix}/{self._count}/{place}", _WAIT_SECONDS):
            raise DsbatchError(
                f"Step {step} was interrupted ({self._cause}) where it cannot be taken again: in the update, "
                "in a pipeline, or at another place on another rank. Start again from a checkpoint."
            )
        self._cause = ""

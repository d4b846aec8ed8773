"""An error, warning or note about one key of a file."""

from dataclasses import dataclass
from typing import Literal

from dsbatch.batch import Sizes
from dsbatch.jobs.document import KeyPath

Level = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class Finding:
    level: Level
    path: KeyPath
    """The key that the finding is about; empty for the whole file."""
    cause: str
    fix: str
    nearest: tuple[Sizes, ...] = ()

    @property
    def message(self) -> str:
        return f"{self.cause} {self.fix}".strip()

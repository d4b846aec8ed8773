"""An error, warning or note about one key of a file."""

from dataclasses import dataclass
from typing import Literal

from dsbatch.batch import Sizes
from dsbatch.jobs.document import KeyPath

Level = Literal["error", "warning", "note"]
GPUS = "gpus"
"""The key of the world size, which is kept with a job's settings although it is not one."""
Setting = int | str | bool
"""The value of a key or a flag. True adds a flag that takes no value, and False removes a key or a flag."""
Offer = tuple[tuple[str, Setting], ...]
"""Changes that together fix an error. A key of a config is given as a dotted path."""


@dataclass(frozen=True)
class Finding:
    level: Level
    path: KeyPath
    """The key that the finding is about; empty for the whole file."""
    cause: str
    fix: str
    nearest: tuple[Sizes, ...] = ()
    offers: tuple[Offer, ...] = ()
    """The alternatives that `fix` names."""

    @property
    def message(self) -> str:
        return f"{self.cause} {self.fix}".strip()

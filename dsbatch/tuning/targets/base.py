"""What a study needs of the file that it tunes."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.jobs.layout import Layout
from dsbatch.tuning.command import Command
from dsbatch.tuning.space import Axis, Point


@dataclass(frozen=True)
class Request:
    """What the user gave."""

    file: str
    layout: Layout
    command: Command
    metric: str = ""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The present ones, under `solve`'s names, where the file does not say."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """A point, ready to launch."""

    sizes: Sizes
    stages: int
    tensor_parallel: int
    content: bytes | None
    """None if the user's file is passed on as it is."""
    command: Command


class Target(ABC):
    """Reads the file and the user's own sizes, and refuses a job that cannot start."""

    metric: str
    suffix: str
    own: Sizes
    source: bytes
    stays_in_its_folder = False
    """Whether the file finds others by its own path."""
    least_split_first = False

    def __init__(self, request: Request) -> None:
        self.request = request
        self.notes: list[str] = []

    @abstractmethod
    def axes(self, role: str) -> list[Axis]:
        """For one of `--vary`'s own names, with default values. None if this kind has no such setting."""

    @abstractmethod
    def axis(self, key: str) -> Axis:
        """For any other key, with no values."""

    @abstractmethod
    def setup(self, point: Point, fills: Mapping[str, Any], *, is_trial: bool) -> Setup:
        """Raises `DsbatchError` for a point that is not valid. `fills` go into the command's placeholders."""

    def without_idle_settings(self, point: Point) -> Point:
        return point

    def leaves_fp16_unscaled(self, point: Point, fills: Mapping[str, Any]) -> bool:
        """Whether DeepSpeed would run fp16 at ZeRO 0, which is fast and barely learns."""
        return False

    def may_fit(self, point: Point, budget_bytes: int) -> bool:
        return True

    def whole_file(self, point: Point, setup: Setup) -> bytes | None:
        """What the result's file holds."""
        return setup.content

    @property
    def path(self) -> Path:
        return Path(self.request.file)

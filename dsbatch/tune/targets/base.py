"""The interface between a study and the file that it tunes."""

import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.job_files.deepspeed.norm_group import ImpliedGroup
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.negatives import Negatives, negatives_of
from dsbatch.job_files.resizing import batch_change
from dsbatch.tune.command import Command
from dsbatch.tune.outputs import command_writing_to
from dsbatch.tune.space import Axis, Point


@dataclass(frozen=True)
class Request:
    """The user's arguments to `dsbatch tune`."""

    file: str
    layout: Layout
    command: Command
    metric: str = ""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The job's current sizes, if the file does not give them, keyed by the argument names of `solve`."""
    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Setup:
    """Everything that is needed to launch one point."""

    sizes: Sizes
    stages: int
    tensor_parallel: int
    content: bytes | None
    """The content of the edited file, or None if the user's file is used unchanged."""
    command: Command
    placeholders: Mapping[str, Any]
    """The varied settings that are passed through the command's placeholders."""

    def words(self, config: Path, trial_dir: Path) -> list[str]:
        """The command with all its placeholders filled in."""
        values = {"config": config, "trial_dir": trial_dir, **self.sizes.as_dict()}
        del values["data_parallel"]
        return self.command.filled({**self.placeholders, **values})


class Target(ABC):
    """A file to tune. The constructor reads the user's own sizes, and raises if the job cannot start."""

    metric: str
    suffix: str
    own: Sizes
    source: bytes
    stays_in_its_folder = False
    """True if the file refers to others relative to its own path, so a trial's copy must be beside it."""
    smallest_tp_pp_first = False

    def __init__(self, request: Request) -> None:
        self.request = request
        self.notes: list[str] = []

    @abstractmethod
    def axes(self, role: str) -> list[Axis]:
        """The axes for a built-in `--vary` name, with default values. Empty if the file has no such key."""

    @abstractmethod
    def axis(self, key: str) -> Axis:
        """The axis for a key that is not a built-in `--vary` name. The caller adds the values to try."""

    @abstractmethod
    def setup(self, point: Point, placeholders: Mapping[str, Any]) -> Setup:
        """Build the file and the command for a point. Raises `DsbatchError` if the point is not valid."""

    def as_trial(self, setup: Setup, folder: Path) -> Setup:
        """A trial's setup: it logs its speed, and has `folder` in place of the real run's output folders."""
        return replace(setup, command=command_writing_to(setup.command, folder))

    def as_best(self, setup: Setup, results: Path) -> Setup:
        """The setup that the study hands to the user. `results` is the study's directory."""
        return setup

    def batch_advice(self, sizes: Sizes) -> list[str]:
        """The advice on the learning rate, if `sizes` have another global batch than the user's."""
        return batch_change(None, self.own.global_batch, sizes.global_batch)

    def implied_group(self) -> ImpliedGroup | None:
        return None

    def negatives(self) -> Negatives | None:
        command = self.request.command
        environment = {**os.environ, **self.request.environment}
        return negatives_of(command.flags(), command.program(), environment, Path())

    def without_ineffective_settings(self, point: Point) -> Point:
        return point

    def leaves_fp16_unscaled(self, point: Point, placeholders: Mapping[str, Any]) -> bool:
        """Whether DeepSpeed would run fp16 at ZeRO 0, which is fast and barely learns."""
        return False

    def may_fit(self, point: Point, budget_bytes: int) -> bool:
        return True

    def whole_file(self, point: Point, setup: Setup) -> bytes | None:
        """The content of the `best` file that the study writes for this point."""
        return setup.content

    @property
    def path(self) -> Path:
        return Path(self.request.file)

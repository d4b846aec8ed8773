"""What interpreting a script has found, and how deeply it is nested."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import Mark

_MAX_DEPTH = 32


@dataclass
class ScriptTrace:
    is_launch: Callable[[Call], bool]
    budget: WorkBudget
    calls: list[Call] = field(default_factory=list)
    """The calls for which `is_launch` is true."""
    unread: list[Mark] = field(default_factory=list)
    """Positions where the script runs code that could not be read, and that may set variables."""
    unparsed: list[Mark] = field(default_factory=list)
    exits: list[Mark] = field(default_factory=list)
    """Conditions that would make the script exit before a launch."""
    files_read: set[str] = field(default_factory=set)
    """The files on disk that the script sources or reads."""
    _depth: int = 0

    def has_launched(self, since: int) -> bool:
        return len(self.calls) > since

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise self.budget.limit_error()
        yield
        self._depth -= 1

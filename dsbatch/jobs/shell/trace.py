"""What interpreting a script has found, and the limits on the interpreter's work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dsbatch.errors import UnreadableError
from dsbatch.jobs.shell.state import Call
from dsbatch.jobs.shell.text import Mark

_MAX_WORK = 3_000_000
_MAX_DEPTH = 32


@dataclass
class ScriptTrace:
    is_launch: Callable[[Call], bool]
    calls: list[Call] = field(default_factory=list)
    """The calls for which `is_launch` is true."""
    unread: list[Mark] = field(default_factory=list)
    """Positions where the script runs code that could not be read, and that may set variables."""
    unparsed: list[Mark] = field(default_factory=list)
    exits: list[Mark] = field(default_factory=list)
    """Conditions that would make the script exit before a launch."""
    _work: int = 0
    _depth: int = 0

    def has_launched(self, since: int) -> bool:
        return len(self.calls) > since

    def spend(self, chars: int, mark: Mark) -> None:
        self._work += chars
        if self._work > _MAX_WORK:
            raise limit_error(mark)

    @contextmanager
    def deeper(self, mark: Mark) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MAX_DEPTH:
            raise limit_error(mark)
        yield
        self._depth -= 1


def limit_error(mark: Mark) -> UnreadableError:
    return UnreadableError(
        f"{mark.file}:{mark.line}: "
        "The script nests, repeats or expands past the limit of dsbatch's interpreter. "
        "Give a script that holds just the launch."
    )

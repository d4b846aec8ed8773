"""What following a script has found, and the limits on that work."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dsbatch.errors import UnreadableError
from dsbatch.jobs.shell.state import Call
from dsbatch.jobs.shell.text import Mark

_MOST_WORK = 3_000_000
_MOST_DEPTH = 32


@dataclass
class ScriptTrace:
    is_launch: Callable[[Call], bool]
    calls: list[Call] = field(default_factory=list)
    """Those that `is_launch` takes."""
    unread: list[Mark] = field(default_factory=list)
    """Where it runs code that is not at hand, and that may set variables."""
    unparsed: list[Mark] = field(default_factory=list)
    exits: list[Mark] = field(default_factory=list)
    """Conditions that would stop it before a launch."""
    _work: int = 0
    _depth: int = 0

    def has_launched(self, since: int) -> bool:
        return len(self.calls) > since

    def spend(self, chars: int, mark: Mark) -> None:
        self._work += chars
        if self._work > _MOST_WORK:
            raise too_much(mark)

    @contextmanager
    def deeper(self, mark: Mark) -> Iterator[None]:
        self._depth += 1
        if self._depth > _MOST_DEPTH:
            raise too_much(mark)
        yield
        self._depth -= 1


def too_much(mark: Mark) -> UnreadableError:
    return UnreadableError(
        f"{mark.file}:{mark.line}: The script nests, repeats or expands past the limit of what is followed. "
        "Give a script that holds just the launch."
    )

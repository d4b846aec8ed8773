"""What a script has set and written so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from dsbatch.jobs.shell.text import Gap, Mark, Text, either, joined, one_of

Value = tuple[Text, ...]
"""A variable's value, as an array. A scalar has one item, and a variable that was unset has none."""
ARGUMENTS = "@"
"""The name of the variable that holds the positional arguments, if they are known."""


class Truth(NamedTuple):
    value: bool | None
    default: str = ""
    """If the value is only a default, the environment variable that can override it."""
    doubt: Mark | None = None
    """If the value is None, the position and the reason why it is unknown."""

    def negated(self) -> "Truth":
        return self if self.value is None else self._replace(value=not self.value)


@dataclass
class State:
    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    files: dict[str, Text] = field(default_factory=dict)
    """The contents of the files that the script has written, by the `key` of their paths."""
    output: Text = field(default_factory=Text)
    ended: str = ""
    """The `exit`, `return`, `break` or `continue` that skips what follows."""

    def copy(self) -> "State":
        return replace(
            self, variables=dict(self.variables), exported=set(self.exported), files=dict(self.files)
        )

    def scalar(self, name: str) -> Text | None:
        return next(iter(self.variables.get(name, ())), None)


@dataclass(frozen=True)
class Call:
    """A program that the script starts."""

    words: list[Text]
    """The command's words, preceded by those of any `srun` or `ssh` that it runs under."""
    mark: Mark
    environment: Mapping[str, Text]
    files: Mapping[str, Text]


def merged(first: State, second: State, doubt: Mark) -> State:
    """Merge the states of two branches, either of which may run.

    A branch that exits is treated as a guard, and assumed not to run.
    """
    if first.ended or second.ended:
        return second if first.ended else first
    variables = {}
    for name in first.variables | second.variables:
        unset = (Text.unknown(Gap("outside", "", name), doubt),)
        variables[name] = _either_value(
            first.variables.get(name, unset), second.variables.get(name, unset), doubt
        )
    files = first.files | second.files
    for name in first.files.keys() & second.files.keys():
        files[name] = either(first.files[name], second.files[name], doubt)
    return State(
        variables, first.exported | second.exported, files, either(first.output, second.output, doubt)
    )


def _either_value(first: Value, second: Value, doubt: Mark) -> Value:
    if first is second:
        return first
    if len(first) <= 1 >= len(second):
        return (either(joined(first), joined(second), doubt),)
    head = tail = 0
    shorter = min(len(first), len(second))
    while head < shorter and first[head].key == second[head].key:
        head += 1
    while head + tail < shorter and first[-1 - tail].key == second[-1 - tail].key:
        tail += 1
    rest = [*first[head : len(first) - tail], *second[head : len(second) - tail]]
    return (
        *(either(first[index], second[index], doubt) for index in range(head)),
        *([one_of(rest, doubt)] if rest else []),
        *(either(first[index], second[index], doubt) for index in range(-tail, 0)),
    )

"""What a script has set and written so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from dsbatch.jobs.shell.budget import COPIED_PER_UNIT, WorkBudget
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
    budget: WorkBudget
    variables: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    files: dict[str, Text] = field(default_factory=dict)
    """The contents of the files that the script has written, by the `key` of their paths."""
    output: Text | None = None
    """The standard output so far. None if nothing captures it."""
    ended: str = ""
    """The `exit`, `return`, `break` or `continue` that skips what follows."""

    @property
    def size(self) -> int:
        return len(self.variables) + len(self.exported) + len(self.files)

    def copy(self) -> "State":
        self.budget.spend(20 + self.size // 8)
        return State(
            self.budget, dict(self.variables), set(self.exported), dict(self.files), self.output, self.ended
        )

    def emit(self, text: Text) -> None:
        if self.output is not None:
            self.budget.spend(len(text) + len(self.output) // COPIED_PER_UNIT)
            self.output += text

    def value(self, name: str) -> Value:
        """A variable's value, charged to the budget. Empty if it is not set."""
        self.budget.spend_on(value := self.variables.get(name, ()))
        return value

    def scalar(self, name: str) -> Text | None:
        return next(iter(self.value(name)), None)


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
    budget = first.budget
    budget.spend(20 + (first.size + second.size) // 3)
    variables = first.variables | second.variables
    for name in [name for name in variables if first.variables.get(name) is not second.variables.get(name)]:
        unset = (Text.unknown(Gap("outside", "", name), doubt),)
        variables[name] = _either_value(
            first.variables.get(name, unset), second.variables.get(name, unset), doubt, budget
        )
    budget.spend(len(first.files))
    files = first.files | second.files
    for name in first.files.keys() & second.files.keys():
        files[name] = either(first.files[name], second.files[name], doubt, budget.spend)
    output = first.output
    if output is not None and second.output is not None:
        output = either(output, second.output, doubt, budget.spend)
    return State(budget, variables, first.exported | second.exported, files, output)


def _either_value(first: Value, second: Value, doubt: Mark, budget: WorkBudget) -> Value:
    if len(first) <= 1 >= len(second):
        return (either(joined(first), joined(second), doubt, budget.spend),)
    budget.spend_on(first + second, each=10)
    head = tail = 0
    shorter = min(len(first), len(second))
    while head < shorter and first[head].key == second[head].key:
        head += 1
    while head + tail < shorter and first[-1 - tail].key == second[-1 - tail].key:
        tail += 1
    rest = [*first[head : len(first) - tail], *second[head : len(second) - tail]]
    return (
        *(either(first[index], second[index], doubt, budget.spend) for index in range(head)),
        *([one_of(rest, doubt)] if rest else []),
        *(either(first[index], second[index], doubt, budget.spend) for index in range(-tail, 0)),
    )

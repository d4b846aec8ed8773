"""What a script has set and written so far."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tree_sitter import Node

from dsbatch.job_files.shell.budget import COPIED_PER_UNIT, WorkBudget
from dsbatch.job_files.shell.syntax import Source
from dsbatch.job_files.shell.text import Gap, Mark, Text, either, one_of

Value = tuple[Text, ...]
"""A variable's value, as an array. A scalar has one item, and a variable that was unset has none."""
ARGUMENTS = "@"
"""The name of the variable that holds the positional arguments, if they are known."""
Attributes = frozenset[str]
"""The letters of `declare`, such as `x` for exported. `x?` is one that only some branches set."""
OPTIONS = "-"
"""The name whose attributes every assigned variable gets, as after `set -a`."""
DEFAULT_IFS = " \t\n"
Function = tuple[Source, Node]


class Truth(NamedTuple):
    value: bool | None
    default: str = ""
    """If the value is only a default, the environment variable that can override it."""
    doubt: Mark | None = None
    """If the value is None, the position and the reason why it is unknown."""

    def negated(self) -> "Truth":
        return self if self.value is None else self._replace(value=not self.value)


TRUE = Truth(True)
UNKNOWN = Truth(None)


@dataclass
class State:
    budget: WorkBudget
    variables: dict[str, Value] = field(default_factory=dict)
    attributes: dict[str, Attributes] = field(default_factory=dict)
    functions: dict[str, tuple[Function, ...]] = field(default_factory=dict)
    """A function has several definitions if branches gave it different ones."""
    files: dict[str, Text] = field(default_factory=dict)
    """The contents of the files that the script has written, by the `key` of their paths."""
    output: Text | None = None
    """The standard output so far. None if nothing captures it."""
    ended: str = ""
    """The `exit`, `return`, `break` or `continue` that skips what follows.

    `continue 2` is `break continue`: one word for each loop that it leaves.
    """

    @property
    def size(self) -> int:
        return len(self.variables) + len(self.attributes) + len(self.functions) + len(self.files)

    @property
    def separators(self) -> str:
        """The value of IFS."""
        value = self.variables.get("IFS")
        return value[0].chars if value else DEFAULT_IFS

    def copy(self) -> "State":
        self.budget.spend(20 + self.size // 8)
        return State(
            self.budget,
            dict(self.variables),
            dict(self.attributes),
            dict(self.functions),
            dict(self.files),
            self.output,
            self.ended,
        )

    def attributes_of(self, name: str) -> Attributes:
        return self.attributes.get(name, frozenset())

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
    folder: str | None = None
    """The folder that it runs in, absolute or relative to where the script starts. None if unknown."""
    stdin: Text | None = None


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
    attributes = first.attributes | second.attributes
    for name, _ in first.attributes.items() ^ second.attributes.items():
        a, b = first.attributes_of(name), second.attributes_of(name)
        attributes[name] = (a & b) | {f"{letter[0]}?" for letter in a ^ b}
    functions = first.functions | second.functions
    for name in first.functions.keys() & second.functions.keys():
        budget.spend(len(both := first.functions[name] + second.functions[name]))
        functions[name] = tuple(dict.fromkeys(both))
    return State(budget, variables, attributes, functions, files, output)


def _either_value(first: Value, second: Value, doubt: Mark, budget: WorkBudget) -> Value:
    if len(first) == len(second) == 1:
        return (either(first[0], second[0], doubt, budget.spend),)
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

"""What commands and assignments need of the interpreter that runs them, which is `flow.Flow`."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

from tree_sitter import Node

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.state import State, Truth
from dsbatch.job_files.shell.syntax import Source
from dsbatch.job_files.shell.text import Mark, Text
from dsbatch.job_files.shell.trace import ScriptTrace
from dsbatch.job_files.shell.variables import Variables
from dsbatch.job_files.shell.words import Expander

Branch = Callable[[], Truth]


class Interpreter(Protocol):
    budget: WorkBudget
    state: State
    source: Source
    """The text that is being run."""
    stdin: Text | None
    trace: ScriptTrace
    words: Expander
    variables: Variables
    loop_depth: int

    def run(self, node: Node) -> Truth: ...

    def run_text(self, text: Text) -> Truth: ...

    def run_in(self, source: Source, nodes: Sequence[Node]) -> Truth: ...

    def in_subshell(self, branch: Branch) -> Text: ...

    def catching(self, ending: str) -> AbstractContextManager[None]: ...

    def either(self, first: Branch, second: Branch, doubt: Mark) -> Truth: ...

    def chain(self, truth: Truth, node: Node, second: Branch) -> Truth: ...

    def pipe(self, stages: Sequence[Branch]) -> Truth: ...

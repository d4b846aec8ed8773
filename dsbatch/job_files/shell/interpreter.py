"""The ways to run statements: in turn, in a subshell, in a pipeline, or as the branches of a condition.

If a condition is unknown, both branches are interpreted and their states are merged.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from tree_sitter import Node

from dsbatch.job_files.shell import conditions, parameters
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.state import TRUE, UNKNOWN, Call, State, Truth, merged
from dsbatch.job_files.shell.syntax import Source, syntax_errors
from dsbatch.job_files.shell.text import Gap, Mark, Text, joined
from dsbatch.job_files.shell.variables import Variables
from dsbatch.job_files.shell.words import Expander

Branch = Callable[[], Truth]
_MAX_DEPTH = 32


@dataclass
class ScriptTrace:
    """What interpreting a script has found."""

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


class Interpreter:
    def __init__(self, trace: ScriptTrace, run: Callable[[Node], Truth]) -> None:
        """`run` interprets one statement."""
        self.run = run
        self.trace, self.budget = trace, trace.budget
        self.state, self.words = State(self.budget), Expander(self)
        self.source = Source(Text(), self.budget)
        self.stdin: Text | None = None
        self.variables = Variables(self, self.words)
        self.loop_depth = 0
        self._depth = 0
        self._early_exits: dict[str, list[tuple[State, Mark]]] = defaultdict(list)

    def run_text(self, text: Text) -> Truth:
        """Interpret `text` up to the first statement that cannot be parsed."""
        source = Source(text, self.budget)
        statements = list(source.root.children if not source.root.is_error else [source.root])
        for index, statement in enumerate(statements):
            if error := next(syntax_errors(statement), None):
                self.trace.unparsed.append(source.mark(error))
                del statements[index:]
                break
        return self.run_in(source, statements)

    def run_in(self, source: Source, nodes: Sequence[Node]) -> Truth:
        if self._depth == _MAX_DEPTH:
            raise self.budget.limit_error()
        outer, self.source = self.source, source
        self._depth += 1
        truth = self.run_all(nodes)
        self._depth -= 1
        self.source = outer
        return truth

    def output_of(self, commands: Text) -> Text:
        unparsed = len(self.trace.unparsed)
        output = self.in_subshell(partial(self.run_text, commands))
        if len(self.trace.unparsed) > unparsed:
            return parameters.unsupported(self.trace.unparsed.pop())[0]
        return output

    def set_scalar(self, name: str, text: Text, mark: Mark) -> None:
        self.variables.set_scalar(name, text, mark)

    def in_subshell(self, branch: Branch) -> Text:
        """Run `branch` in a subshell and return its output. Only its file writes outlast the subshell."""
        outer, self.state = self.state, self.state.copy()
        self.state.output = Text()
        scopes, loop_depth = self.variables.locals, self.loop_depth
        self.loop_depth = 0
        with self.catching("return"), self.catching("break"), self.catching("continue"):
            branch()
        self.variables.locals, self.loop_depth = scopes, loop_depth
        inner, self.state = self.state, outer
        outer.files = inner.files
        return inner.output or Text()

    @contextmanager
    def catching(self, ending: str) -> Iterator[None]:
        """At the end of the block, merge in the branches that left it by `return`, `break` or `continue`."""
        outer, self._early_exits[ending] = self._early_exits[ending], []
        yield
        exits, self._early_exits[ending] = self._early_exits[ending], outer
        for state in (self.state, *(state for state, _ in exits)):
            first, _, rest = state.ended.partition(" ")
            if first == ending:
                state.ended = rest
        for state, doubt in exits:
            self._merge(state, self.state, doubt)

    def either(self, first: Branch, second: Branch, doubt: Mark) -> Truth:
        """Run two branches, of which the script would take one."""
        before = self.state.copy()
        first_truth, first_state, self.state = first(), self.state, before
        second_truth = second()
        self._merge(first_state, self.state, doubt)
        return first_truth if first_truth.value is second_truth.value else UNKNOWN

    def _merge(self, first: State, second: State, doubt: Mark) -> None:
        for state in (first, second):
            if state.ended not in ("", "exit"):
                self.budget.spend(state.size)  # For the memory of a copy that is kept.
                self._early_exits[state.ended.partition(" ")[0]].append((state.copy(), doubt))
        self.state = merged(first, second, doubt)

    def chain(self, truth: Truth, node: Node, second: Branch) -> Truth:
        """Run the right side of the `&&` or `||` in `node`, given the result of the left side."""
        is_or = any(child.type == "||" for child in node.children)
        if self.state.ended:
            return truth
        later = self.branch(truth.negated() if is_or else truth, second, lambda: Truth(is_or), node)
        return conditions.combined(truth, later, is_or)

    def pipe(self, stages: Sequence[Branch]) -> Truth:
        outer = self.stdin
        for stage in stages:
            self.stdin = self.in_subshell(stage)
        self.state.emit(self.stdin or Text())
        self.stdin = outer
        return UNKNOWN

    def run_all(self, nodes: Sequence[Node]) -> Truth:
        self.budget.spend(len(nodes))
        truth = TRUE
        for node in nodes:
            if not node.is_named or self.state.ended:
                continue
            if self.source.is_in_background(node):
                truth = self.pipe([partial(self.run, node)])
            else:
                truth = self.run(node)
        return truth

    def branch(self, truth: Truth, if_true: Branch, if_false: Branch, node: Node) -> Truth:
        mark = self.source.mark(node)
        if truth.value is None:
            return self.either(if_true, if_false, mark._replace(gap=truth.doubt.gap if truth.doubt else None))
        before, calls = self.state.copy(), len(self.trace.calls)
        taken, other = (if_true, if_false) if truth.value else (if_false, if_true)
        result = taken()
        if self.state.ended == "exit" and len(self.trace.calls) == calls:
            # The branch is a guard that exits before any launch, so continue as if it was not taken.
            self.state = before
            if truth.default and truth.default not in before.variables:
                gap = Gap(
                    "opaque", f"it comes from ${truth.default}, which the script requires", truth.default
                )
                before.variables[truth.default] = (Text.unknown(gap, mark),)
            elif not truth.default:
                self.trace.exits.append(mark)
            return other()
        if truth.default:
            self.mark_as_default(node, truth.default)
        return result

    def mark_as_default(self, node: Node, name: str) -> None:
        raw = self.source.raw(node)
        first, last = raw.marks[0], raw.marks[-1]
        self.budget.spend(20 + len(raw) // 4)

        def tagged(text: Text) -> Text:
            self.budget.spend(20 + 6 * len(text) + 30 * len(text.chars.split()))
            is_plain = not re.search(r"\s", text.chars) and len(self.state.variables[variable]) == 1
            return joined(
                word.by_default(name) if is_plain or first.line <= word.marks[0].line <= last.line else word
                for word in text.find_all(r"\S+|\s+")
            )

        for variable in set(re.findall(r"\b(\w+)\+?=", raw.chars)) & self.state.variables.keys():
            self.state.variables[variable] = tuple(map(tagged, self.state.variables[variable]))

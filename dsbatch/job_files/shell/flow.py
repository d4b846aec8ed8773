"""Control flow. If a condition is unknown, both branches are interpreted and their states are merged."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial, reduce

from tree_sitter import Node

from dsbatch.job_files.shell import conditions
from dsbatch.job_files.shell.arithmetic import assigned_names
from dsbatch.job_files.shell.budget import COPIED_PER_UNIT
from dsbatch.job_files.shell.commands import Commands
from dsbatch.job_files.shell.interpreter import Branch
from dsbatch.job_files.shell.state import ARGUMENTS, OPTIONS, State, Truth, merged
from dsbatch.job_files.shell.syntax import Source, syntax_errors
from dsbatch.job_files.shell.text import Gap, Mark, Text, joined
from dsbatch.job_files.shell.trace import ScriptTrace
from dsbatch.job_files.shell.variables import Variables
from dsbatch.job_files.shell.words import Expander

_TRUE = Truth(True)
_MAX_ITERATIONS = 32
_IN_LOOP = "it changes in a loop"


class Flow:
    def __init__(self, trace: ScriptTrace) -> None:
        self.trace, self.budget = trace, trace.budget
        self.state, self.words = State(self.budget), Expander(self)
        self.source = Source(Text(), self.budget)
        self.stdin: Text | None = None
        self.variables = Variables(self, self.words)
        self.loop_depth = 0
        self.commands = Commands(self)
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
        outer, self.source = self.source, source
        with self.trace.deeper():
            truth = self._all(nodes)
        self.source = outer
        return truth

    def output_of(self, commands: Text) -> Text:
        unparsed = len(self.trace.unparsed)
        output = self.in_subshell(partial(self.run_text, commands))
        if len(self.trace.unparsed) > unparsed:
            return Text.unknown(
                Gap("opaque", "it uses syntax that dsbatch does not interpret"), self.trace.unparsed.pop()
            )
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
        return first_truth if first_truth.value is second_truth.value else Truth(None)

    def _merge(self, first: State, second: State, doubt: Mark) -> None:
        for state in (first, second):
            if state.ended not in ("", "exit"):
                self.budget.spend(state.size)  # For the memory of a copy that is kept.
                self._early_exits[state.ended.partition(" ")[0]].append((state.copy(), doubt))
        self.state = merged(first, second, doubt)

    def run(self, node: Node) -> Truth:
        self.budget.mark = mark = self.source.mark(node)
        self.budget.spend(30 + 3 * node.child_count + (node.end_byte - node.start_byte) // COPIED_PER_UNIT)
        children = node.named_children
        match node.type:
            case "if_statement":
                return self._if([node, *(child for child in children if child.type.endswith("_clause"))])
            case "case_statement":
                value = self.words.whole(self.source.raw(children[0]))
                return self._case(value, [child for child in children if child.type == "case_item"], node)
            case "list":
                return self.chain(self.run(children[0]), node, partial(self.run, children[-1]))
            case "pipeline":
                return self.pipe([partial(self.run, child) for child in children])
            case "negated_command":
                return self._all(children).negated()
            case "subshell":
                output = self.in_subshell(partial(self._all, children))
                self.state.emit(output)
                return Truth(None)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self.loop_depth += 1
                with self.catching("break"):
                    self._loop(node, mark)
                self.loop_depth -= 1
                return Truth(None)
            case "command" if self.source.text.chars.startswith("((", node.start_byte):
                return self._is_nonzero(self.source.raw(node))
            case "compound_statement" | "do_group" | "variable_assignments":
                return self._all(children)
            case "test_command":
                fields = self.words.grouped(self.source.raw(node)[2:-2], splits=False)
                return conditions.test(fields, self.state, is_double=True)
        return self.commands.run(node)

    def chain(self, truth: Truth, node: Node, second: Branch) -> Truth:
        """Run the right side of the `&&` or `||` in `node`, given the result of the left side."""
        is_or = any(child.type == "||" for child in node.children)
        if self.state.ended:
            return truth
        later = self._branch(truth.negated() if is_or else truth, second, lambda: Truth(is_or), node)
        return conditions.combined(truth, later, is_or)

    def pipe(self, stages: Sequence[Branch]) -> Truth:
        outer = self.stdin
        for stage in stages:
            self.stdin = self.in_subshell(stage)
        self.state.emit(self.stdin or Text())
        self.stdin = outer
        return Truth(None)

    def _all(self, nodes: Sequence[Node]) -> Truth:
        self.budget.spend(len(nodes))
        truth = _TRUE
        for node in nodes:
            if not node.is_named or self.state.ended:
                continue
            if self.source.is_in_background(node):
                truth = self.pipe([partial(self.run, node)])
            else:
                truth = self.run(node)
        return truth

    def _branch(self, truth: Truth, if_true: Branch, if_false: Branch, node: Node) -> Truth:
        mark = self.source.mark(node)
        if truth.value is None:
            return self.either(if_true, if_false, mark._replace(gap=truth.doubt.gap if truth.doubt else None))
        before, calls = self.state.copy(), len(self.trace.calls)
        taken, other = (if_true, if_false) if truth.value else (if_false, if_true)
        result = taken()
        if self.state.ended == "exit" and not self.trace.has_launched(calls):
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
            self._mark_as_default(node, truth.default)
        return result

    def _mark_as_default(self, node: Node, name: str) -> None:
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

    def _if(self, clauses: Sequence[Node]) -> Truth:
        if not clauses:
            return _TRUE
        self.budget.spend(3 * clauses[0].child_count + len(clauses) // COPIED_PER_UNIT)
        parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((index for index, child in enumerate(parts) if child.type == "then"), None)
        if then is None:
            return self._all(parts)
        truth = self._all(parts[:then])
        return self._branch(
            truth, partial(self._all, parts[then:]), partial(self._if, clauses[1:]), clauses[0]
        )

    def _case(self, value: Text, items: Sequence[Node], node: Node) -> Truth:
        if not items:
            return _TRUE
        self.budget.spend(3 * items[0].child_count + len(items) // COPIED_PER_UNIT)
        truths = [
            conditions.matches(value, self.words.pattern(self.source.raw(pattern)), self.budget)
            for pattern in items[0].children_by_field_name("value")
        ]
        truth = reduce(partial(conditions.combined, decisive=True), truths, Truth(False))
        return self._branch(
            truth, partial(self._arm, value, items, node), partial(self._case, value, items[1:], node), node
        )

    def _arm(self, value: Text, items: Sequence[Node], node: Node) -> Truth:
        children = items[0].children
        self.budget.spend(len(children) + len(items) // COPIED_PER_UNIT)
        truth = self._all(children[next(index for index, each in enumerate(children) if each.type == ")") :])
        if children[-1].type == ";&" and items[1:]:
            return self._arm(value, items[1:], node)
        return self._case(value, items[1:], node) if children[-1].type == ";;&" else truth

    def _loop(self, node: Node, mark: Mark) -> None:
        body = node.children_by_field_name("body")

        def iteration() -> Truth:
            with self.catching("continue"):
                return self._all(body)

        truth = Truth(None)
        changing: list[str] = []
        if node.type == "for_statement":
            name, raws = self.source.raw(node.named_children[0]).chars, node.children_by_field_name("value")
            items = [word for raw in raws for word in self.words.fields(self.source.raw(raw))]
            items = items if raws else list(self.state.value(ARGUMENTS))
            whole = joined(items)
            if whole.outside == ARGUMENTS or (not raws and not items):
                return self._mark_as_default(node, "1")
            if whole.is_known and len(items) <= _MAX_ITERATIONS and not re.search(r"[*?\[{]", whole.chars):
                for item in items:
                    if not self.state.ended:
                        self.set_scalar(name, item, mark)
                        iteration()
                return None
            self.variables.forget(name, _IN_LOOP, mark)
            changing = [name]
        elif node.type == "while_statement":
            for _ in range(_MAX_ITERATIONS):
                truth = self._all(node.children_by_field_name("condition"))
                truth = truth.negated() if node.children[0].type == "until" else truth
                if truth.value is False or self.state.ended:
                    return self._mark_as_default(node, truth.default)
                if truth.value is None:
                    break
                iteration()
        else:
            header = self.source.text.chars[node.start_byte : body[0].start_byte]
            self.budget.spend(4 * len(header))
            changing = assigned_names(header)
            for name in changing:
                self.variables.forget(name, _IN_LOOP, mark)

        def unknown_iteration() -> Truth:
            for name in changing:
                self.variables.forget(name, _IN_LOOP, mark)
            return iteration()

        # The iteration count is unknown: repeat until an iteration changes no more of what is known.
        known = None
        while not self.state.ended and known != (
            known := (self._known_names(), self.state.attributes_of(OPTIONS))
        ):
            self._branch(Truth(None, doubt=truth.doubt), unknown_iteration, lambda: _TRUE, node)
        return None

    def _known_names(self) -> set[str]:
        self.budget.spend(sum(4 + len(value) for value in self.state.variables.values()))
        return {name for name, value in self.state.variables.items() if all(text.is_known for text in value)}

    def _is_nonzero(self, raw: Text) -> Truth:
        result = self.words.calculate(raw, raw)
        return (
            Truth(result.chars != "0", result.default)
            if result.is_known
            else conditions.unknown_truth(result)
        )

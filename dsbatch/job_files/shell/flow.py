"""Compound statements: `if`, `case`, loops, lists and pipelines."""

import re
from collections.abc import Sequence
from functools import partial, reduce

from tree_sitter import Node

from dsbatch.job_files.shell import conditions
from dsbatch.job_files.shell.arithmetic import assigned_names
from dsbatch.job_files.shell.budget import COPIED_PER_UNIT
from dsbatch.job_files.shell.commands import Commands
from dsbatch.job_files.shell.interpreter import Interpreter, ScriptTrace
from dsbatch.job_files.shell.state import ARGUMENTS, OPTIONS, TRUE, UNKNOWN, Truth
from dsbatch.job_files.shell.text import Mark, Text, joined

_MAX_ITERATIONS = 32
_IN_LOOP = "it changes in a loop"


class Flow:
    def __init__(self, trace: ScriptTrace) -> None:
        self.shell = Interpreter(trace, self.run)
        self.commands = Commands(self.shell)

    def run(self, node: Node) -> Truth:
        shell = self.shell
        shell.budget.mark = mark = shell.source.mark(node)
        shell.budget.spend(30 + 3 * node.child_count + (node.end_byte - node.start_byte) // COPIED_PER_UNIT)
        children = node.named_children
        match node.type:
            case "if_statement":
                return self._if([node, *(child for child in children if child.type.endswith("_clause"))])
            case "case_statement":
                value = shell.words.whole(shell.source.raw(children[0]))
                return self._case(value, [child for child in children if child.type == "case_item"], node)
            case "list":
                return shell.chain(self.run(children[0]), node, partial(self.run, children[-1]))
            case "pipeline":
                return shell.pipe([partial(self.run, child) for child in children])
            case "negated_command":
                return shell.run_all(children).negated()
            case "subshell":
                output = shell.in_subshell(partial(shell.run_all, children))
                shell.state.emit(output)
                return UNKNOWN
            case "for_statement" | "while_statement" | "c_style_for_statement":
                shell.loop_depth += 1
                with shell.catching("break"):
                    self._loop(node, mark)
                shell.loop_depth -= 1
                return UNKNOWN
            case "command" if shell.source.text.chars.startswith("((", node.start_byte):
                raw = shell.source.raw(node)
                result = shell.words.calculate(raw, raw)
                if not result.is_known:
                    return conditions.unknown_truth(result)
                return Truth(result.chars != "0", result.default)
            case "compound_statement" | "do_group" | "variable_assignments":
                return shell.run_all(children)
            case "test_command":
                fields = shell.words.grouped(shell.source.raw(node)[2:-2], splits=False)
                return conditions.test(fields, shell.state, is_double=True)
        return self.commands.run(node)

    def _if(self, clauses: Sequence[Node]) -> Truth:
        if not clauses:
            return TRUE
        shell = self.shell
        shell.budget.spend(3 * clauses[0].child_count + len(clauses) // COPIED_PER_UNIT)
        parts = [child for child in clauses[0].children if not child.type.endswith("_clause")]
        then = next((index for index, child in enumerate(parts) if child.type == "then"), None)
        if then is None:
            return shell.run_all(parts)
        truth = shell.run_all(parts[:then])
        return shell.branch(
            truth, partial(shell.run_all, parts[then:]), partial(self._if, clauses[1:]), clauses[0]
        )

    def _case(self, value: Text, items: Sequence[Node], node: Node) -> Truth:
        if not items:
            return TRUE
        shell = self.shell
        shell.budget.spend(3 * items[0].child_count + len(items) // COPIED_PER_UNIT)
        truths = [
            conditions.matches(value, shell.words.pattern(shell.source.raw(pattern)), shell.budget)
            for pattern in items[0].children_by_field_name("value")
        ]
        truth = reduce(partial(conditions.combined, decisive=True), truths, Truth(False))
        return shell.branch(
            truth, partial(self._arm, value, items, node), partial(self._case, value, items[1:], node), node
        )

    def _arm(self, value: Text, items: Sequence[Node], node: Node) -> Truth:
        children = items[0].children
        self.shell.budget.spend(len(children) + len(items) // COPIED_PER_UNIT)
        truth = self.shell.run_all(children[[child.type for child in children].index(")") :])
        if children[-1].type == ";&" and items[1:]:
            return self._arm(value, items[1:], node)
        return self._case(value, items[1:], node) if children[-1].type == ";;&" else truth

    def _loop(self, node: Node, mark: Mark) -> None:
        shell = self.shell
        body = node.children_by_field_name("body")

        def iteration() -> Truth:
            with shell.catching("continue"):
                return shell.run_all(body)

        truth = UNKNOWN
        changing: list[str] = []
        if node.type == "for_statement":
            name, raws = shell.source.raw(node.named_children[0]).chars, node.children_by_field_name("value")
            items = [word for raw in raws for word in shell.words.fields(shell.source.raw(raw))]
            items = items if raws else list(shell.state.value(ARGUMENTS))
            whole = joined(items)
            if whole.outside == ARGUMENTS or (not raws and not items):
                return shell.mark_as_default(node, "1")
            if whole.is_known and len(items) <= _MAX_ITERATIONS and not re.search(r"[*?\[{]", whole.chars):
                for item in items:
                    if not shell.state.ended:
                        shell.variables.set_scalar(name, item, mark)
                        iteration()
                return None
            shell.variables.forget(name, _IN_LOOP, mark)
            changing = [name]
        elif node.type == "while_statement":
            for _ in range(_MAX_ITERATIONS):
                truth = shell.run_all(node.children_by_field_name("condition"))
                truth = truth.negated() if node.children[0].type == "until" else truth
                if truth.value is False or shell.state.ended:
                    return shell.mark_as_default(node, truth.default)
                if truth.value is None:
                    break
                iteration()
        else:
            header = shell.source.text.chars[node.start_byte : body[0].start_byte]
            shell.budget.spend(4 * len(header))
            changing = assigned_names(header)
            for name in changing:
                shell.variables.forget(name, _IN_LOOP, mark)

        def unknown_iteration() -> Truth:
            for name in changing:
                shell.variables.forget(name, _IN_LOOP, mark)
            return iteration()

        # The iteration count is unknown: repeat until an iteration changes no more of what is known.
        known = None
        while not shell.state.ended and known != (
            known := (self._known_names(), shell.state.attributes_of(OPTIONS))
        ):
            shell.branch(Truth(None, doubt=truth.doubt), unknown_iteration, lambda: TRUE, node)
        return None

    def _known_names(self) -> set[str]:
        variables = self.shell.state.variables
        self.shell.budget.spend(sum(4 + len(value) for value in variables.values()))
        return {name for name, value in variables.items() if all(text.is_known for text in value)}

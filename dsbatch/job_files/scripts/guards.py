"""Assignments that limit a variable, such as `[ $MBS -gt 4 ] && MBS=4`. An edit must leave them alone."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tree_sitter import Node

from dsbatch.job_files.scripts.script import LaunchScript
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.syntax import Source, marked
from dsbatch.job_files.shell.text import Mark

_COMPARISON = re.compile(r"\s-(gt|ge|lt|le|ne)\s|[<>%]")
_CONDITIONALS = ("list", "if_statement", "elif_clause", "while_statement")
_MAX_DEFINITIONS = 4


class Guard(NamedTuple):
    variable: str
    line: int
    definitions: list[tuple[int, int]]
    """The spans of the variable's earlier values, the latest first."""


def guard_at(script: LaunchScript, spans: Sequence[tuple[int, int]]) -> Guard | None:
    """The guard that holds one of these spans of the script, if any does."""
    if not spans or not _COMPARISON.search(script.text[: max(spans)[1]]):
        return None
    budget = WorkBudget(Mark(script.name, 1))
    source = Source(marked(script.name, script.text, budget), budget)
    script.trace.budget.spent += budget.spent // 2  # So that it counts against the limit on an edit's work.
    offsets = {mark.start: index for index, mark in enumerate(source.text.marks)}
    for index in (offsets[start] for start, _ in spans if start in offsets):
        inner = source.root.descendant_for_byte_range(index, index + 1)
        node = next((each for each in _outwards(inner) if each.type == "variable_assignment"), None)
        if node and _is_guard(source, node):
            name = _variable(source, node)
            return Guard(name, source.mark(node).line, _definitions(source, name, node.start_byte))
    return None


def _outwards(node: Node | None) -> Iterator[Node]:
    while node:
        yield node
        node = node.parent


def _variable(source: Source, assignment: Node) -> str:
    return source.raw(assignment.children[0]).chars


def _is_guard(source: Source, assignment: Node) -> bool:
    """True if the assignment depends on a numeric test of its own variable."""
    use = re.compile(rf"\b{re.escape(_variable(source, assignment))}\b")
    conditions = (_condition(source, each) for each in _outwards(assignment) if each.type in _CONDITIONALS)
    tests = (*conditions, *re.findall(r"\(\((.*)\?", source.raw(assignment).chars[:200]))
    return any(use.search(test) and _COMPARISON.search(test) for test in tests)


def _condition(source: Source, node: Node) -> str:
    ends = (each.start_byte for each in node.children if each.type in ("then", "do_group", "&&", "||"))
    return source.text.chars[node.start_byte : next(ends, node.start_byte)]


def _definitions(source: Source, name: str, before: int) -> list[tuple[int, int]]:
    spans = []
    for match in [*re.finditer(rf"\b{re.escape(name)}=", source.text.chars[:before])][-_MAX_DEFINITIONS:]:
        node = source.root.descendant_for_byte_range(match.start(), match.end())
        if not node or node.type != "variable_assignment" or _is_guard(source, node):
            continue
        value = source.raw(node)[len(name) + 1 :]
        if number := re.fullmatch(r"""["']?(?:\$\{\w+:?[-=]["']?)?([0-9]+)["'}]*""", value.chars):
            value = value[number.start(1) : number.end(1)]
        if value and (number or "((" in value.chars):
            spans.append((value.marks[0].start, value.marks[-1].end))
    return spans[::-1]

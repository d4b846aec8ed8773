"""A script's syntax tree, and the text under its nodes."""

import os
import re
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import repeat

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from dsbatch.errors import UnreadableError
from dsbatch.job_files.shell.budget import UNITS_PER_SECOND, WorkBudget
from dsbatch.job_files.shell.outline import outline
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text

MAX_CHARS = 256 * 1024
# As in `DATA=<path to your data>`. A redirection from one file and to another has a space before its `>`.
_PLACEHOLDER = re.compile(r"(?<![<\w])<[A-Za-z][^<>\n|&$]{0,200}(?<![ \d])>(?: \(e\.g\.[^\n]{0,500}\))?")
_IRREGULAR = re.compile(rf"(?P<blank>{_PLACEHOLDER.pattern})|\A\ufeff|\r?\n|\r|\Z")
_AMPERSAND = re.compile(rb"[ \t]*&(?![&>])")
_MAX_UNTRIED_BYTES = 4096
_MAX_PARSE_SECONDS = 0.4
_USUAL_SECONDS_PER_BYTE = 0.6e-6
_PARSER = Parser(Language(tree_sitter_bash.language()))


def marked(name: str, content: str, budget: WorkBudget) -> Text:
    """A file's text without its byte-order mark and carriage returns, and with gaps for its placeholders."""
    if len(content) > MAX_CHARS:
        raise UnreadableError(f"{name} is over 256 KiB, the limit for a script. Is it the right file?")
    budget.spend(len(content) + 12 * sum(map(content.count, "\r\n<")))
    marks: list[Mark] = []
    chars, line, start = [], 1, 0
    for match in _IRREGULAR.finditer(content):
        chars.append(content[start : match.start()].replace(GAP, "?"))
        marks += _marks(name, line, start, match.start())
        start = match.end()
        if match["blank"]:
            chars.append(GAP)
            marks.append(Mark(name, line, gap=Gap("opaque", "it is a placeholder")))
        elif match[0].endswith(("\r", "\n")):
            chars.append("\n")
            marks.append(Mark(name, line, start - 1, start))
            line += 1
    return Text("".join(chars), tuple(marks))


def _marks(name: str, line: int, start: int, end: int) -> Iterator[Mark]:
    """A mark for each offset. Calling `Mark` itself for each would take twice as long."""
    offsets = range(start, end), range(start + 1, end + 1)
    fields = zip(repeat(name), repeat(line), *offsets, *map(repeat, Mark(name, line)[4:]))
    return map(partial(tuple.__new__, Mark), fields)


class Source:
    def __init__(self, text: Text, budget: WorkBudget) -> None:
        # The newlines end a line continuation at the end of the text.
        self.text = text + Text.of("\n\n", text.marks[-1] if text else Mark("", 0))
        self._outline = outline(self.text.chars, budget)
        self.root = _parsed(self._outline, budget)

    def is_in_background(self, statement: Node) -> bool:
        return bool(_AMPERSAND.match(self._outline, statement.end_byte))

    def raw(self, node: Node) -> Text:
        return self.text[node.start_byte : node.end_byte]

    def mark(self, node: Node) -> Mark:
        return self.text.marks[min(node.start_byte, len(self.text) - 1)]


def syntax_errors(node: Node) -> Iterator[Node]:
    """The nodes that tree-sitter could not parse."""
    if node.is_error or node.is_missing:
        yield node
    elif node.has_error:
        for child in node.children:
            yield from syntax_errors(child)


def _parsed(code: bytes, budget: WorkBudget) -> Node:
    """Parse `code` within the budget.

    On ambiguous or invalid input, such as a long unfinished pipeline, tree-sitter needs quadratic time and
    memory in one step that no callback can interrupt. So a child process tries a long text first, and
    any time beyond the usual is charged as it was measured.
    """
    is_tried = len(code) > _MAX_UNTRIED_BYTES
    budget.spend(100 + len(code) // 2 + 20_000 * is_tried)
    if is_tried and not _parses_in_time(code):
        raise budget.limit_error()
    start = time.thread_time()
    root = _PARSER.parse(code).root_node
    excess = time.thread_time() - start - len(code) * _USUAL_SECONDS_PER_BYTE - 1e-4
    budget.spend(2 * root.descendant_count + round(max(0, excess) * UNITS_PER_SECOND) * (1 + is_tried))
    return root


def _parses_in_time(code: bytes) -> bool:
    """False if a child process that parses `code` runs out of CPU time. True if none can be started."""
    with suppress(OSError):
        if child := os.fork():
            return os.waitpid(child, 0)[1] == 0
        try:
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, _MAX_PARSE_SECONDS)
            _PARSER.parse(code)
        finally:
            os._exit(0)
    return True

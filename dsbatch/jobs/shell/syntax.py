"""A script's syntax tree, and the text under its nodes."""

import re
from collections.abc import Iterator
from functools import cache

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from dsbatch.errors import UnreadableError
from dsbatch.jobs.shell.text import GAP, Gap, Mark, Text

MAX_CHARS = 256 * 1024
# As in `DATA=<path to your data>`. A redirection from one file and to another has a space before its `>`.
_PLACEHOLDER = re.compile(r"(?<![<\w])<[A-Za-z][^<>\n|&$]{0,200}(?<![ \d])>(?: \(e\.g\.[^\n]*\))?")
_WORDS = {
    "string",
    "expansion",
    "arithmetic_expansion",
    "command_substitution",
    "heredoc_body",
    "test_command",
}


def marked(name: str, content: str) -> Text:
    """A file's text without its byte-order mark and carriage returns, and with gaps for its placeholders."""
    if len(content) > MAX_CHARS:
        raise UnreadableError(f"{name} is over 256 KiB, the limit for a script. Is it the right file?")
    blanks = {match.start(): match.end() for match in _PLACEHOLDER.finditer(content)}
    chars, marks, line, skip_to = [], [], 1, int(content.startswith("\ufeff"))
    for offset, char in enumerate(content):
        if offset < skip_to or content.startswith("\r\n", offset):
            continue
        if offset in blanks:
            skip_to = blanks[offset]
            chars.append(GAP)
            marks.append(Mark(name, line, gap=Gap("opaque", "it is a placeholder")))
        else:
            chars.append({"\r": "\n", GAP: "?"}.get(char, char))
            marks.append(Mark(name, line, offset, offset + 1))
        line += char in "\r\n"
    return Text("".join(chars), tuple(marks))


class Source:
    def __init__(self, text: Text) -> None:
        # The newlines end a line continuation at the end of the text.
        self.text = text + Text.of("\n\n", text.marks[-1] if text else Mark("", 0))
        # One byte for each character, so that the tree's offsets are the text's.
        self.root = _parser().parse(re.sub(r"[^\x01-\x7f]", ".", self.text.chars).encode()).root_node

    def raw(self, node: Node) -> Text:
        return self.text[node.start_byte : node.end_byte]

    def mark(self, node: Node) -> Mark:
        return self.text.marks[min(node.start_byte, len(self.text) - 1)]


def syntax_errors(node: Node) -> Iterator[Node]:
    """The nodes that tree-sitter could not parse. Errors inside a word are skipped: `words` parses those."""
    if node.is_error or node.is_missing:
        yield node
    elif node.has_error and node.type not in _WORDS:
        for child in node.children:
            yield from syntax_errors(child)


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))

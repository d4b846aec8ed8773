"""A script with its words masked, so that tree-sitter parses only the statements.

tree-sitter misreads many words. It ends `X=a/$B/$C/d` after the second `$`, and takes the rest for a command.
`words` expands each word from the real text, so the outline only has to keep every offset:

    [[ -n $B ]] && X=a/$B/$C/d  # why
    [[ ..... ]] && X=.........
"""

import re

from dsbatch.job_files.shell.budget import COPIED_PER_UNIT, WorkBudget
from dsbatch.job_files.shell.quoting import HEREDOC, closing, heredoc_end

_TOKEN = re.compile(
    rf"""
      (?P<plain> (?: [ \t;&|)] | >(?!\() | (?:[A-Za-z_]\w*=[\w./-]*|[\w./-]+|[{{}}!])(?=[ \t\n;&|)]) )+
               | <<< | <(?![<(]) )
    | (?P<blank> \#[^\n]* | \\\n )
    | (?P<newline> \n )
    | (?P<heredoc> {HEREDOC} )
    | (?P<test> \[\[(?=\s) )
    | (?P<parenthesis> \( )
    """,
    re.VERBOSE | re.ASCII,
)
_IN_WORD = re.compile(r"""\\.|[<>]\(|\$[({['"]|['"`]|(?<=[?*+@!])\(|(?P<end>[ \t\n;&|()<>])""", re.DOTALL)
_TEST_END = re.compile(r"(?<=[\s)])\]\](?=[\s;&|)])")
_ASSIGNED = re.compile(r"([A-Za-z_]\w*(?:\[[^\n]*?\])?)(\+?=)", re.ASCII)
_KEPT = re.compile(r"[\w-]+|[{}]", re.ASCII)
_ARRAY = re.compile(r"=\(([^()]*)\)")
_REDIRECTION = r" *(?:\d?[<>]&?|\d?>>|&>>?) *[\w./-]+"
_REDIRECTED_ASSIGNMENT = re.compile(
    rf"((?:\A|[\n;&|(){{]|\b(?:then|do|else) )[ \t]*\w+\+?=[\w./-]*)((?:{_REDIRECTION}){{1,4}})(?= *[\n;&|)])"
)
_ENDS_IN_ASSIGNMENT = re.compile(rf"(=(?:\([^()]*\)|[\w./-]*)(?:{_REDIRECTION}){{0,4}}[ \t]*)\n(?![;&])")
_UNCLOSED = '"'
_BEFORE_HEREDOC = "\r"
"""Stands for a newline that must stay one. The script itself has no carriage returns."""


def outline(chars: str, budget: WorkBudget) -> bytes:
    """One byte for each character of `chars`, which must end in a newline."""
    pieces: list[str] = []
    heredocs: list[re.Match[str]] = []
    position = 0
    while position < len(chars):
        budget.spend(4)
        match = _TOKEN.match(chars, position)
        if not match:
            piece = _word(chars, position, budget)
        elif match.lastgroup == "blank":
            piece = " " * len(match[0])
        elif match.lastgroup == "test":
            piece = _test(chars, position)
        elif match.lastgroup == "parenthesis":
            piece = _parenthesis(chars, position, budget)
        else:
            piece = match[0]
            if match.lastgroup == "heredoc":
                heredocs.append(match)
            elif match.lastgroup == "newline":
                piece = _BEFORE_HEREDOC if heredocs else piece
                for heredoc in heredocs:
                    piece += _heredoc_body(chars, position + len(piece), heredoc)
                heredocs.clear()
        pieces.append(piece)
        position += len(piece)
    masked = _ARRAY.sub(lambda array: f"=({_as_items(array[1])})", "".join(pieces))
    # tree-sitter wants a command after `A=1 2>log`, and would take `A=1 B=2` for the prefix of the next line.
    masked = _REDIRECTED_ASSIGNMENT.sub(lambda match: match[1].ljust(len(match[0])), masked)
    masked = _ENDS_IN_ASSIGNMENT.sub(r"\1;", masked).replace(_BEFORE_HEREDOC, "\n")
    return re.sub(r"[^\x01-\x7f]", ".", masked).encode()


def _as_items(words: str) -> str:
    return re.sub(r"[^\s;&|<>]", ".", words).replace("\n", " ")


def _word(chars: str, start: int, budget: WorkBudget) -> str:
    position = start
    while (match := _IN_WORD.search(chars, position)) and not match["end"]:
        budget.spend(8)
        position = match.end() if match[0][0] == "\\" else closing(chars, match.start())
    if not match:
        return _UNCLOSED.ljust(len(chars) - start, ".")
    word = chars[start : max(match.start(), start + 1)]
    budget.spend(8 + len(word) // COPIED_PER_UNIT)
    while word.endswith("\\\n"):
        word = word[:-2]
    if _KEPT.fullmatch(word):
        return word
    if assigned := _ASSIGNED.match(word):
        return (re.sub(r"\W", "_", assigned[1], flags=re.ASCII) + assigned[2]).ljust(len(word), ".")
    return "." * len(word)


def _test(chars: str, start: int) -> str:
    if not (end := _TEST_END.search(chars, start)):
        return _UNCLOSED.ljust(len(chars) - start, ".")
    return "[[ ".ljust(end.start() - start - 1, ".") + " ]]"


def _parenthesis(chars: str, start: int, budget: WorkBudget) -> str:
    """An arithmetic command as one word, the header of a `for` loop, or else the one parenthesis."""
    if not chars.startswith("((", start):
        return "("
    end = closing(chars, start + 1)
    if not chars.startswith(")", end):
        budget.spend(4 * (end - start))  # The text is scanned again.
        return "("
    formula = chars[start + 2 : end - 1]
    is_loop_header = formula.count(";") == 2
    return f"(({re.sub('[^;]', '1', formula)}))" if is_loop_header else "." * (end + 1 - start)


def _heredoc_body(chars: str, start: int, heredoc: re.Match[str]) -> str:
    """The body as one line, and the line that ends it. tree-sitter would skip a body's leading blanks."""
    end, after = heredoc_end(chars, start, heredoc)
    return "\n".rjust(end - start, ".")[: end - start] + chars[end:after]

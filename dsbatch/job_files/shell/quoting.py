"""Where a quote, a substitution or a here-document ends."""

import re

HEREDOC = r"<<(?P<tabs>-?)[ \t]*(?P<delimiter>(?:[^\s;&|()<>'\"]|'[^'\n]*'|\"[^\"\n]*\")+)"
_SUBSTITUTION = r"\\.|`|\$\(\(|\$[({]"
_NESTED = rf"{_SUBSTITUTION}|\$'|['\"]"
_COMMANDS = rf"{_NESTED}|(?<![^\s;(])(?:#[^\n]*|case(?=\s+\S+\s+in\s))|<<<|{HEREDOC}|\n"
# For each kind of opening: the text that closes it, and what else has a meaning inside.
_INSIDE = {
    opening: (closer, re.compile(pattern, re.DOTALL))
    for opening, closer, pattern in (
        ("'", "'", "'"),
        ("$'", "'", r"\\.|'"),
        ("`", "`", r"\\.|`"),
        ('"', '"', rf'{_SUBSTITUTION}|"'),
        ("${", "}", rf"{_NESTED}|\}}"),
        ("[", "]", rf"{_NESTED}|[][]"),
        ("$[", "]", rf"{_NESTED}|[][]"),
        ("(", ")", rf"{_NESTED}|[()]"),
        ("$(", ")", rf"{_COMMANDS}|\(\(?|\)"),
        ("case", "esac", rf"{_COMMANDS}|(?<=[\s;])esac\b"),
    )
}
_OPENING = re.compile(r"\$\(\(|[$<>]\(|\$[{['\"]|.", re.DOTALL)


def closing(chars: str, start: int) -> int:
    """The offset just past the end of the quote, bracket or substitution that opens at `start`."""
    opening = _OPENING.match(chars, start)
    assert opening
    stack, position = _opened(opening[0], "("), opening.end()
    heredocs: list[re.Match[str]] = []
    while stack:
        closer, pattern = _INSIDE[stack[-1]]
        if not (match := pattern.search(chars, position)):
            return len(chars)
        position = match.end()
        if match[0] == closer:
            stack.pop()
        elif match.lastgroup == "delimiter":
            heredocs.append(match)
        elif match[0] == "\n":
            for heredoc in heredocs:
                position = heredoc_end(chars, position, heredoc)[1]
            heredocs.clear()
        else:
            stack += _opened(match[0], stack[-1])
    return position


def heredoc_end(chars: str, start: int, heredoc: re.Match[str]) -> tuple[int, int]:
    """The span of the line that ends a here-document. `heredoc` is a match of `HEREDOC`."""
    delimiter = re.sub(r"""['"\\]""", "", heredoc["delimiter"])
    for line in re.compile(".*\n").finditer(chars, start, chars.rfind("\n") + 1):
        if (line[0].lstrip("\t") if heredoc["tabs"] else line[0]) == f"{delimiter}\n":
            return line.span()
    return len(chars), len(chars)


def _opened(symbol: str, inside: str) -> list[str]:
    """What `symbol` opens. A plain `(` holds arithmetic or a pattern, unless it is among commands."""
    if symbol in ("$((", "(("):
        return ["(", "("]
    if symbol in ("<(", ">(") or (symbol == "(" and inside == "$("):
        return ["$("]
    if symbol == '$"':
        return ['"']
    return [symbol] if symbol in _INSIDE else []

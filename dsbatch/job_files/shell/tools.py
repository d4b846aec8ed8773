"""The output of the few commands by which scripts build paths and configs."""

import posixpath
import re
from collections.abc import Callable
from itertools import takewhile

from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.parameters import substituted
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text, joined

Reader = Callable[[Text], Text | None]
"""A function that returns a file's content, given its path."""


def output(
    name: str, words: list[Text], stdin: Text | None, read: Reader, mark: Mark, budget: WorkBudget
) -> Text | None:
    """The command's output, or None if only running it would tell."""
    options = [word.chars for word in words if word.chars.startswith("-")]
    operands = [word for word in words if not word.chars.startswith("-")]
    if name == "echo":
        given = list(takewhile(re.compile("-[neE]+").fullmatch, (word.chars for word in words)))
        text = joined(words[len(given) :], " ")
        if "e" in "".join(given) and "\\" in text.chars:
            return None
        return text + Text.of("" if "n" in "".join(given) else "\n", mark)
    if name in ("cat", "tee") and (name == "tee" or not words):
        return stdin
    if name == "sed":
        return _sed_output(words, stdin, read, budget)
    if len(operands) != 1:
        return None
    [path] = operands
    if (
        name in ("realpath", "readlink")
        and path.chars.startswith("/")
        and options in ([], ["-f"], ["-e"], ["--"])
    ):
        return Text.of(posixpath.normpath(path.chars), mark) if path.is_known else path
    if name in ("dirname", "basename") and path.is_known and options in ([], ["--"]):
        if not re.match("/?[^/]", path.chars):  # posixpath differs on "", "/" and "//a".
            return None
        return Text.of(getattr(posixpath, name)(path.chars.rstrip("/")) or ".", mark)
    return None


def unknown_output(name: str, mark: Mark) -> Text:
    shown = "a command" if GAP in name else f"`{name[:40]}`"
    return Text.unknown(Gap("opaque", f"it is the output of {shown}"), mark)


def _sed_output(words: list[Text], stdin: Text | None, read: Reader, budget: WorkBudget) -> Text | None:
    """The output of `sed s/NAME/$value/`, which scripts use to fill in templates. None for other uses."""
    rest = [word for word in words if word.chars != "-e"]
    count = max(1, len(words) - len(rest))
    text = read(rest[count]) if len(rest) == count + 1 else stdin if len(rest) == count else None
    for script in rest[:count]:
        match = re.fullmatch(r"s([/|#])([\w<>@%{}]+)\1((?:(?!\1)[^&\\])*)\1(g?)", script.chars)
        if text is None or not match:
            return None
        budget.spend(200)
        new, lines = script[match.start(3) : match.end(3)], text.find_all(r".*\n|.+")
        text = joined(substituted(line, match[2], new, 0 if match[4] else 1, budget) for line in lines)
    return text

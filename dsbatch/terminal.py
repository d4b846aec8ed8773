"""Terminal output. Text from a user's file is printed literally, never as markup or escape sequences."""

import codecs
import io
import re
import sys
from functools import cache
from typing import TYPE_CHECKING, TextIO

if TYPE_CHECKING:  # rich is slow to import, and a message to a pipe does not need it.
    from rich.console import Console
    from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_ASCII = str.maketrans("×→●○·─━│└…█", "x>*o.--|+.#")


def _nearest_ascii(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    text = error.object[error.start : error.end].translate(_ASCII)
    return text.encode("ascii", "backslashreplace").decode(), error.end


codecs.register_error("dsbatch", _nearest_ascii)


def console(*, stderr: bool = False) -> "Console":
    return _console(_stream(stderr))


def plain(text: str, style: str = "") -> "Text":
    from rich.text import Text

    return Text(_escape_controls(text), style)


def say(text: str, style: str = "", *, stderr: bool = False) -> None:
    """Print a message. In a pipe or a log it stays on one line, for grep."""
    stream = _stream(stderr)
    if stream.isatty():
        _console(stream).print(plain(text, style))
    else:
        print(_escape_controls(text), file=stream, flush=True)


def progress(text: str) -> None:
    say(one_line_of(text), "dim", stderr=True)


def one_line_of(text: str) -> str:
    """Escape newlines, so that a name or a value from a user's file cannot start a line of its own."""
    return text.replace("\n", "\\n")


def _escape_controls(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def _stream(stderr: bool) -> TextIO:
    stream = sys.stderr if stderr else sys.stdout
    if isinstance(stream, io.TextIOWrapper) and stream.errors != "dsbatch":
        stream.reconfigure(errors="dsbatch")
    return stream


@cache
def _console(stream: TextIO) -> "Console":
    from rich.console import Console

    return Console(file=stream, markup=False, highlight=False, emoji=False)

"""The folder that `cd`, `pushd` and `popd` have changed to."""

import posixpath
from collections.abc import Sequence

from dsbatch.job_files.shell.state import State
from dsbatch.job_files.shell.text import Gap, Mark, Text

STACK = "folder stack"
"""The hidden array of `pushd`. Its first item is the current folder, absolute or relative to the start."""


def current(state: State) -> str | None:
    folder = state.scalar(STACK)
    return folder.chars if folder and folder.is_known else None


def change(state: State, command: str, words: Sequence[Text], mark: Mark) -> None:
    stack = state.value(STACK)
    operands = [word for word in words if word.chars not in ("--", "-L", "-P")]
    folder = Text.unknown(Gap("opaque", f"it depends on `{command}`"), mark)
    if command == "popd":
        state.variables[STACK] = (folder,) if operands or len(stack) < 2 else stack[1:]
        return
    if len(operands) == 1 and _is_literal(operands[0]):
        path, here = operands[0].chars, current(state)
        if here or posixpath.isabs(path):
            folder = Text.of(posixpath.normpath(posixpath.join(here or "", path)), mark)
    state.variables[STACK] = (folder, *(stack if command == "pushd" else stack[1:]))


def _is_literal(path: Text) -> bool:
    """True for a path that the script or `--env` spells out. `$0` is not one, as sbatch runs a copy."""
    is_spelled = all(mark.start >= 0 or mark.file == "--env" for mark in path.marks)
    return is_spelled and path.is_known and not path.chars.startswith(("-", "+", "~"))

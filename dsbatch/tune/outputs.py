"""Keep a trial out of the places where the real run writes its checkpoints and logs."""

import posixpath
import re
import shlex
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from dsbatch.errors import DsbatchError
from dsbatch.job_files.scripts.editing import Rereader
from dsbatch.job_files.scripts.script import AnyScript, LaunchScript
from dsbatch.job_files.shell.commands import path_key
from dsbatch.job_files.shell.text import GAP
from dsbatch.tune.command import Command

_FOLDER_FLAGS = (
    *("save", "save-dir", "save-path", "output-dir", "output-path", "out-dir", "work-dir"),
    *("tensorboard-dir", "logging-dir", "log-dir", "wandb-save-dir", "config-logger-dir"),
    *("non-persistent-global-ckpt-dir", "non-persistent-local-ckpt-dir", "save-hf"),
)
_FLAG = "--(?:" + "|".join(flag.replace("-", "[-_]") for flag in _FOLDER_FLAGS) + ")"
_EXPANSION = r"\$\([^()\n]*\)|\$\{[^}\n]*\}|`[^`\n]*`"
_BARE = r"""[^\s"'`;|&()<>\\]"""
_WORD = rf"""(?!-)(?:{_EXPANSION}|\\"[^"\s]+\\"|"[^"\s][^"\n]*"(?=[\s/;)]|$)|'[^'\s][^'\n]*'|{_BARE})+"""
"""A shell word. It ends before the closing quote of a string that it is part of."""
_FLAG_AND_VALUE = re.compile(
    rf"""((?<![\w-]){_FLAG}(?:=|(?:["'](?=\s))?(?:\s|\\\n)+))({_WORD})""", re.MULTILINE
)
_TEE = re.compile(rf"(\|&?(?:\s|\\\n)*tee +(?:-[a-z-]+ +)*){_WORD}", re.MULTILINE)
_LOG_REDIRECTION = re.compile(rf"(> *)(?=[^\s>]+\.(?:log|out|err)\b){_WORD}", re.MULTILINE)
_WRITING_PROGRAMS = ("rm", "mv", "cp", "rsync", "ln", "touch")
_JOB_OVERRIDE = re.compile(r"^(--set=)?dsbatch\.output_dir=")


def command_writing_to(command: Command, folder: Path) -> Command:
    """The command, with `folder` in place of each output folder that is not the trial's already."""
    words = []
    for before, word in pairwise(["", *command.words]):
        flag, sign, value = word.partition("=")
        if "{trial_dir}" in word:
            words.append(word)
        elif re.fullmatch(_FLAG, before):
            words.append(_moved(word, folder))
        elif re.fullmatch(_FLAG, flag) and sign:
            words.append(f"{flag}={_moved(value, folder)}")
        elif match := _JOB_OVERRIDE.match(word):
            words.append(f"{match[0]}{folder}")
        elif re.fullmatch("-[a-z]*c", before):  # The code of `bash -c`.
            words.append(_with_flags_at(word, folder))
        else:
            words.append(word)
    return Command(tuple(words))


def _moved(value: str, folder: Path) -> str:
    """A program of the user's own may take a switch or a file's name under the same flag."""
    if re.fullmatch(r"-.*|[0-9]*|true|false", value, re.IGNORECASE):
        return value
    return str(folder / Path(value).name if re.search(r"\.[a-z]{2,11}$", value) else folder)


def script_writing_to(script: AnyScript, folder: Path) -> AnyScript:
    """The script, with its output folders and its logs in `folder`. Raises if that is uncertain."""
    real = {path for _, path in _folders(script) if not _is_inside(path, str(folder.parent))}
    text = script.text
    for pattern in (_TEE, _LOG_REDIRECTION):
        text = pattern.sub(lambda match: match[1] + shlex.quote(str(folder / "script.log")), text)
    reread = Rereader(script)
    # The flags alone are tried first, as a variable may also name the checkpoint that the job starts from.
    for attempt in (text, _with_variables_at(text, folder)):
        moved = _with_flags_at(attempt, folder)
        edited = script if moved == script.text else reread(moved)
        writer = next(_writers(edited, folder, real), None) if edited else "the script"
        if edited and not writer:
            return edited
    raise DsbatchError(
        f"{script.name}: A trial would write where the real run does, as {writer} cannot be pointed at "
        f"{folder}. Give that path as a plain value in the script itself, and choose an -o without spaces."
    )


def _with_flags_at(text: str, folder: Path) -> str:
    return _FLAG_AND_VALUE.sub(lambda match: match[1] + shlex.quote(str(folder)), text)


def _with_variables_at(text: str, folder: Path) -> str:
    """The text, with `folder` as the value of each variable that an output flag starts with."""
    for match in _FLAG_AND_VALUE.finditer(text):
        if variable := re.match(r'"?\$\{?([A-Za-z_]\w*)', match[2]):
            assignment = re.compile(rf"((?<![\w$-]){variable[1]}=){_WORD}", re.MULTILINE)
            text = assignment.sub(lambda found: found[1] + shlex.quote(str(folder)), text)
    return text


def _folders(script: LaunchScript) -> Iterator[tuple[str, str]]:
    """Each output flag of a launch with its value, in every branch."""
    for call in script.launches:
        words: list[str] = []
        for word in call.words:
            gap = word.gaps[0].gap if word.chars == GAP else None
            words += gap.options.split() if gap and gap.options else [path_key(word) if word else ""]
        for given, after in pairwise([*words, "-"]):
            flag, sign, value = given.partition("=")
            if re.fullmatch(_FLAG, flag) and (sign or not after.startswith("-")):
                yield flag, value if sign else after


def _writers(script: LaunchScript, folder: Path, real: set[str]) -> Iterator[str]:
    """The flags, commands and files by which the script would still write outside the trial's folder."""
    yield from (flag for flag, path in _folders(script) if not _is_inside(path, str(folder.parent)))
    written = [(posixpath.basename(path), path) for path in script.state.files]
    for call in script.started:
        program, *words = call.words
        if program.chars in _WRITING_PROGRAMS:
            targets = words if program.chars in ("rm", "mv", "touch") else words[-1:]
            written += [(f"{program.chars} on line {call.mark.line}", path_key(word)) for word in targets]
    for name, path in written:
        if not _is_inside(path, str(folder.parent)) and any(_is_inside(path, place) for place in real):
            yield name


def _is_inside(path: str, place: str) -> bool:
    return f"{posixpath.normpath(path)}/".startswith(f"{posixpath.normpath(place)}/")

"""The values that a script passes to its programs and writes to files, for comparing two scripts."""

import posixpath
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from dsbatch.errors import DsbatchError
from dsbatch.job_files.scripts.launcher import program_index
from dsbatch.job_files.scripts.script import LaunchScript, program_of
from dsbatch.job_files.shell.commands import path_key
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import GAP, Mark, Text, joined

_WORLD_SIZE = re.compile(
    r"(n|num-|n-|total-|actor-num-)?(gpus?|nodes|devices|machines|processes|accelerators)(-per-node)?"
    r"|n(proc|tasks)(-per-node)?|tasks-per-node|world-size|(cuda|ascend-rt)-visible-devices|gpu-ids|gres|slots|slurm-.*|omp-num-threads"
    r"|master-addr|include|rdzv-(endpoint|backend|id)|node-rank"
)
_LAUNCHER_OPTIONS = ("n", "np", "i", "g")
"""These give the world size only before the program, which may have other uses for them."""
_LABEL = re.compile(r"(run|job)-name|(wandb|swanlab)-.*(name|group|notes|tags)|(tensorboard|logging|log)-dir")
_LOG_FILE = re.compile(r"^/dev/|\.(log|out|err)$")
_HARMLESS_PROGRAMS = ("mkdir", "seq", "sleep")
_CLUSTER_PROGRAMS = ("srun", "ray")
_TOKEN = r"""[^\s="'{}\\:,]+([:,][^\s="'{}\\:,]+)*"""


@dataclass(frozen=True)
class Effect:
    """One word that a program gets, or that is written to a file."""

    name: str
    """The flag, key or variable whose value it is. Empty for any other word."""
    value: str
    receiver: str = field(compare=False)
    """The program or file, unless it is the job itself."""
    mark: Mark = field(compare=False)

    @property
    def subject(self) -> str:
        return " of ".join(filter(None, (self.name, self.receiver))) or "an argument"


def check_only_changes(before: LaunchScript, after: LaunchScript, intended: Collection[str]) -> None:
    """Raise if the scripts differ in more than the `intended` flags and keys, the world size and labels."""
    for old, new in zip_longest(effects_of(before, intended), effects_of(after, intended)):
        if old != new:
            changed = old or new
            if old and new and old.name == new.name:
                outcome = f"would go from {_shown(old)} to {_shown(new)}"
            else:
                outcome = "the script would run other commands or flags"
            raise DsbatchError(
                f"{changed.mark.file}:{changed.mark.line}: {changed.subject[:80]} is derived from a size "
                f"that would change, and {outcome}. Write out the value that you want there first."
            )


def effects_of(script: LaunchScript, ignored: Collection[str]) -> list[Effect]:
    """All but the world size, the labels of a run, and the job's flags and keys in `ignored`."""
    names = set(map(_plain, ignored))
    config = script.flags.get(script.config_flag)
    if config and path_key(config.value) in script.launches[-1].files:
        names.add(script.config_flag)  # The file's content counts, and not its name.
    used = set(re.findall(r"\$\{?(\w+)", script.text))
    for formula in re.findall(r"\(\((.*)", script.text):
        used.update(re.findall(r"\w+", formula))

    effects: list[Effect] = []
    for call in sorted(script.started, key=lambda call: not _is_launch(script, call)):
        if posixpath.basename(call.words[0].chars) not in _HARMLESS_PROGRAMS:
            effects += _of_program(script, call, names)
            effects += _of_environment(call, used)
    for path, content in script.state.files.items():
        if not _LOG_FILE.search(path):
            effects += _of_text(content, names, posixpath.basename(path))
    effects += _of_sed(script, names)
    # Where a path may change, so may the commands that use it.
    for name, flag in script.flags.items():
        is_path = name in ("save", script.config_flag) or name.endswith("-dir")
        if is_path and (name in names or _may_change(name)) and len(path := _expanded(flag.value)) > 3:
            effects = [replace(effect, value=effect.value.replace(path, name)) for effect in effects]
    return effects


def _is_launch(script: LaunchScript, call: Call) -> bool:
    return any(call.mark == launch.mark for launch in script.launches) and script.is_launch(call)


def _of_program(script: LaunchScript, call: Call, ignored: Collection[str]) -> Iterator[Effect]:
    program = program_of(call) or posixpath.basename(call.words[0].chars)
    is_launch = _is_launch(script, call)
    if is_launch:
        start = script.program_start(call) or 0
    elif program in _CLUSTER_PROGRAMS and program_index(call.words) is None:
        start = len(call.words)
    else:
        start = 0
    launcher = [token for word in call.words[:start] for token in _tokens(word)]
    own = [token for word in call.words[start:] for token in _tokens(word)]
    if is_launch:
        own = _without(own, ignored)
    receiver = "" if is_launch else program
    for tokens in (_without(launcher, (*_LAUNCHER_OPTIONS, *ignored)), own):
        for before, token in zip(["", *tokens], tokens, strict=False):
            is_value = before.startswith("-") and not token.startswith("--")
            yield Effect(before if is_value else "", token, receiver, call.mark)
    if call.stdin:
        yield from _of_text(call.stdin, (), f"the input of {program}")


def _of_environment(call: Call, used: Collection[str]) -> Iterator[Effect]:
    """A variable that the script exports and never reads is meant for its programs."""
    for name, value in sorted(call.environment.items()):
        if name not in used and not _may_change(name):
            yield Effect(f"${name}", value.chars, "", call.mark)


def _of_sed(script: LaunchScript, ignored: Collection[str]) -> Iterator[Effect]:
    """The reader does not follow `sed -i`, so its words are filled in with the variables' last values."""

    def value(reference: re.Match[str]) -> str:
        return joined(script.state.variables.get(reference[1] or reference[2], ())).chars

    config = script.flags.get(script.config_flag)
    for match in re.finditer(r"^[ \t]*sed +(-i|--in-place)(\\\n|.)*", script.text, re.MULTILINE):
        command = re.sub(r"\$\{(\w+)\}|\$(\w+)", value, match[0])
        if not config or command.split()[-1].strip("\"'") != config.value.chars:
            mark = Mark(script.name, script.text.count("\n", 0, match.start()) + 1)
            yield from _of_text(Text.of(command, mark), ignored, "sed")


def _of_text(text: Text, ignored: Collection[str], receiver: str) -> Iterator[Effect]:
    for line in text.find_all(r".+"):
        tokens = _without([match[0] for match in re.finditer(_TOKEN, _expanded(line))], ignored)
        for before, token in zip(["", *tokens], tokens, strict=False):
            is_key = bool(re.fullmatch(r"-*[A-Za-z_][\w.-]*", before)) and not token.startswith("--")
            yield Effect(before if is_key else "", token, receiver, line.marks[0])


def _tokens(word: Text) -> list[str]:
    """The word, with a name apart from its value."""
    chars = _expanded(word)
    if chars.lstrip().startswith("{"):
        return [match[0] for match in re.finditer(_TOKEN, chars)]
    parts = chars.split() if word.chars == GAP else [chars]
    tokens: list[str] = []
    for part in parts:
        match = re.fullmatch(r"([\w.-]+)=(.*)|(-[A-Za-z])([0-9]+)", part, re.DOTALL)
        tokens += [group for group in match.groups() if group] if match else [part]
    return tokens


def _expanded(text: Text) -> str:
    """The text, with the known alternatives in place of each unknown part."""
    options = (mark.gap.options if mark.gap else "" for mark in text.gaps)
    return re.sub(GAP, lambda _: next(options), text.chars)


def _without(tokens: Sequence[str], ignored: Collection[str]) -> list[str]:
    """The tokens, without those that name what may change, and without the value after each."""
    kept = []
    expects_value = False
    for token in tokens:
        if expects_value and not token.startswith("--"):
            expects_value = False
            continue
        expects_value = _plain(token) in ignored or _may_change(token)
        if not expects_value:
            kept.append(token)
    return kept


def is_world_size(name: str) -> bool:
    """True for a flag, key or variable that says where, or on how many ranks, a job runs."""
    return bool(_WORLD_SIZE.fullmatch(_plain(name)))


def _may_change(name: str) -> bool:
    return is_world_size(name) or bool(_LABEL.fullmatch(_plain(name)))


def _plain(name: str) -> str:
    return name[:200].lstrip("-").replace("_", "-").lower()


def _shown(effect: Effect) -> str:
    return effect.value[-80:] or '""'

"""A launch script, as far as it can be known without running it."""

import gc
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from pathlib import Path
from typing import ClassVar, TypeVar

from dsbatch.errors import UnreadableError
from dsbatch.job_files.findings import GPUS
from dsbatch.job_files.folders import changed_folders
from dsbatch.job_files.scripts.flags import Flag, flags_of
from dsbatch.job_files.scripts.launcher import Way, WorldSize, program_index, world_size_of
from dsbatch.job_files.shell.budget import MAX_WORK, WorkBudget
from dsbatch.job_files.shell.flow import Flow
from dsbatch.job_files.shell.interpreter import ScriptTrace
from dsbatch.job_files.shell.state import Call, State
from dsbatch.job_files.shell.text import Mark, Text, either
from dsbatch.job_files.syntax.reading import read_text, script_templates

_MAX_LAUNCHES = 64
AnyScript = TypeVar("AnyScript", bound="LaunchScript")


@dataclass(frozen=True)
class ShellScript:
    """A script's text and what it runs, before its kind is known."""

    name: str
    text: str
    encoding: str
    environment: Mapping[str, str]
    trace: ScriptTrace = field(repr=False)
    state: State = field(repr=False)
    """The variables and the written files at the script's end."""

    @property
    def calls(self) -> list[Call]:
        return [call for call in self.trace.calls if not _is_stray(call)]

    @cached_property
    def started(self) -> list[Call]:
        """Every program that the script starts. This takes another reading, which only an edit needs."""
        started: list[Call] = []
        interpret(self.name, self.text, self.environment, self.trace.is_launch, started=started)
        return started

    @property
    def stray_flag_lines(self) -> list[Call]:
        """Lines of flags that bash runs as commands of their own, as after a missing backslash."""
        return [call for call in self.trace.calls if _is_stray(call)]

    def no_launch_error(self, cause: str, fix: str) -> UnreadableError:
        if self.trace.unparsed:
            mark = self.trace.unparsed[0]
            return UnreadableError(
                f"{mark.file}:{mark.line}: This cannot be read as bash. Try `bash -n` on it."
            )
        if self.trace.unread:
            fix += (
                f" Line {self.trace.unread[0].line} runs code that dsbatch cannot read; "
                "--env NAME=VALUE can complete its path."
            )
        return UnreadableError(f"{self.name} {cause} {fix}")


@dataclass(frozen=True)
class LaunchScript(ShellScript, ABC):
    """A script with the launches of one tool. Flags are named without dashes, and with hyphens inside."""

    launches: list[Call] = field(repr=False)
    flags: dict[str, Flag] = field(repr=False)
    """The launch's flags, with the world size under the key `GPUS`."""
    unknown_words: list[Mark] = field(repr=False)
    world: WorldSize = field(repr=False)

    size_flags: ClassVar[Sequence[str]]
    """The flags that hold a size. A new flag goes beside the first that is given."""
    global_batch_flags: ClassVar[Sequence[str]]
    resized_flags: ClassVar[Sequence[str]]
    """The flags that `generate` may write."""
    following_flags: ClassVar[Sequence[str]] = ()
    """The flags that may change with the sizes, where the script derives them from those."""
    config_flag: ClassVar[str]
    """The flag that names the DeepSpeed JSON."""

    @classmethod
    @abstractmethod
    def is_launch(cls, call: Call) -> bool: ...

    @classmethod
    def launches_in(cls, reading: ShellScript) -> list[Call]:
        return [call for call in reading.calls if cls.is_launch(call)]

    @classmethod
    def program_start(cls, call: Call) -> int | None:
        """The index of the word at which the launcher's options end."""
        return program_index(call.words)

    @classmethod
    def words_with_flags(cls, call: Call) -> Sequence[Text]:
        return call.words

    @classmethod
    def own_ways(cls, call: Call) -> Sequence[Way]:
        """How the tool counts its ranks where it launches them itself."""
        return ()

    @classmethod
    def of(cls: type[AnyScript], reading: ShellScript) -> AnyScript | None:
        """None if the script has no launch of this tool."""
        if not (launches := cls.launches_in(reading)):
            return None
        budget = reading.trace.budget
        budget.mark = launches[-1].mark
        if len(launches) > _MAX_LAUNCHES:
            raise budget.limit_error()
        found = flags_of([cls.words_with_flags(call) for call in launches], budget)
        worlds = [
            world_size_of(call, cls.program_start(call), budget, cls.own_ways(call)) for call in launches
        ]
        total = reduce(lambda a, b: either(a, b, budget.mark, budget.spend), (each.total for each in worlds))
        others = (part for each in worlds for part in (*each.factors * (each is not worlds[0]), *each.echoes))
        flags = found.given | {GPUS: Flag(Text.of(GPUS, launches[0].mark), [total])}
        world = replace(worlds[0], total=total, echoes=tuple(others))
        read = reading.name, reading.text, reading.encoding, reading.environment, reading.trace, reading.state
        return cls(*read, launches, flags, found.unknown_words, world)

    def with_text(self: AnyScript, text: str, budget: WorkBudget) -> AnyScript | None:
        return self.of(
            interpret(self.name, text, self.environment, self.trace.is_launch, self.encoding, budget)
        )

    @property
    def program(self) -> str:
        return program_of(self.launches[0])

    @cached_property
    def launch_folders(self) -> list[Path]:
        return changed_folders(self.name, self.launches[-1].folder)

    @property
    def is_open(self) -> bool:
        """True if the launch may also get flags that could not be read from the script."""
        return any(map(self.is_opaque, self.unknown_words))

    def is_opaque(self, word: Mark) -> bool:
        """True if an unknown word could hold anything.

        False if it is empty unless the environment sets it.
        """
        gap = word.gap
        return not gap or gap.kind != "outside" or (bool(self.trace.unread) and gap.name.isidentifier())

    def mark_of(self, name: str) -> Mark:
        """The position where the flag's value is defined, or that of the launch if there is none."""
        flag = self.flags.get(name)
        marks = (flag.mark, flag.name.marks[0]) if flag else ()
        return next((mark for mark in marks if mark.line), self.launches[0].mark)

    def spelled(self, name: str) -> str:
        """The flag with its dashes, in the script's own style."""
        sizes = (self.flags[each].name.chars for each in (name, *self.size_flags) if each in self.flags)
        return f"--{name.replace('-', '_') if '_' in next(sizes, '') else name}"

    def why_unknown(self, name: str) -> tuple[str, str]:
        """Explain why a flag's value is unknown. Returns the cause and the fix."""
        mark = self.flags[name].gap if name in self.flags else next(iter(self.unknown_words), None)
        gap = mark.gap if mark else None
        why = gap.why if gap and name in self.flags else "the script does not give it"
        if name == GPUS:
            return f"The number of GPUs is unknown: {why}.", "Give --gpus."
        fix = (
            f"Give --env {gap.name}=VALUE." if gap and gap.name not in ("", "@") else "Write it as a number."
        )
        return f"{self.spelled(name)} is unknown: {why}.", fix

    def to_bytes(self) -> bytes:
        return self.text.encode(self.encoding)


def script_text(source: str) -> tuple[str, str]:
    """The text and encoding of the file at `source`, or else of the template of that name."""
    path = source if Path(source).is_file() else str(script_templates().get(source, source))
    return read_text(path, "Give the path of a launch script.")


def interpret(
    name: str,
    text: str,
    environment: Mapping[str, str],
    is_launch: Callable[[Call], bool],
    encoding: str = "utf-8",
    budget: WorkBudget | None = None,
    started: list[Call] | None = None,
) -> ShellScript:
    """Read a script. Each program that it starts is added to `started`, if that is given."""
    budget = budget or WorkBudget(Mark(name, 1))

    def is_kept(call: Call) -> bool:
        if started is not None:
            started.append(
                replace(call, environment=flow.shell.variables.environment(), stdin=flow.shell.stdin)
            )
        return is_launch(call) or _is_stray(call)

    trace = ScriptTrace(is_kept, budget)
    flow = Flow(trace)
    # The cycle collector would scan the mark of every character again and again, for a quarter of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        flow.commands.start(name, text, environment)
    except RecursionError as error:
        raise budget.limit_error() from error
    finally:
        if budget.spent > MAX_WORK:
            gc.freeze()  # The script is refused, and one scan of its marks would take a fifth as long again.
        if was_collecting:
            gc.enable()
    trace.is_launch = is_launch
    return ShellScript(name, text, encoding, environment, trace, flow.shell.state)


def program_of(call: Call) -> str:
    index = 0 if call.words[0].chars.endswith(".py") else program_index(call.words)
    return "" if index is None else posixpath.basename(call.words[index].chars)


def mentions(call: Call, pattern: str) -> bool:
    """True if the pattern matches in a word of the call, or in what an unknown word may be."""
    options = (mark.gap.options for word in call.words for mark in word.gaps if mark.gap)
    return bool(re.search(pattern, "\n".join((*(word.chars for word in call.words), *options)), re.MULTILINE))


def _is_stray(call: Call) -> bool:
    return bool(re.match(r"\s*--[a-z]", call.words[0].chars))

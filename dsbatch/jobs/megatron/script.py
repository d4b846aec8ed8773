"""A Megatron launch script, as far as it can be known without running it."""

import gc
import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, reduce
from pathlib import Path

from dsbatch.errors import UnreadableError
from dsbatch.jobs.megatron.arguments import GPUS, PATTERNS, Arguments
from dsbatch.jobs.megatron.flags import Flag, flags_of
from dsbatch.jobs.megatron.ranks import world_size_of
from dsbatch.jobs.reading import read_text, script_templates
from dsbatch.jobs.shell.budget import MAX_WORK, WorkBudget
from dsbatch.jobs.shell.flow import Flow
from dsbatch.jobs.shell.state import Call
from dsbatch.jobs.shell.text import Mark, Text, either
from dsbatch.jobs.shell.trace import ScriptTrace

_SIZE_FLAG = re.compile(r"--((micro|global)[-_]batch|(tensor|pipeline)[-_]model[-_]parallel)[-_]size\b")
_MAX_LAUNCHES = 64
_MAX_PATTERN_CHARS = 2000
"""A plan parses each pattern again for every layout."""


@dataclass(frozen=True)
class Script:
    name: str
    text: str
    encoding: str
    environment: Mapping[str, str]
    trace: ScriptTrace = field(repr=False)
    launches: list[Call] = field(repr=False)
    flags: dict[str, Flag] = field(repr=False)
    """The launch's flags, with the world size under the key `GPUS`."""
    unknown_words: list[Mark] = field(repr=False)

    @cached_property
    def arguments(self) -> Arguments:
        values = {
            name: None if flag.gap else tuple(word.chars for word in flag.words)
            for name, flag in self.flags.items()
        }
        if self.is_wrapped:  # A wrapper's boolean flags take `true` or `false`, and it has its own defaults.
            values = {name: words for name, words in values.items() if words != ("false",)}
            values.setdefault("global-batch-size", None)
        return Arguments(values, is_open=any(self.is_opaque(mark) for mark in self.unknown_words))

    @property
    def program(self) -> str:
        return next(
            (posixpath.basename(w.chars) for w in self.launches[0].words if w.chars.endswith(".py")), ""
        )

    @cached_property
    def is_wrapped(self) -> bool:
        """True if the flags go to a wrapper, such as ms-swift, which spells them with underscores."""
        spellings = (flag.name.chars for name, flag in self.flags.items() if _SIZE_FLAG.match(f"--{name}"))
        return not self.program.startswith("pretrain_") and any("_" in name for name in spellings)

    def is_opaque(self, word: Mark) -> bool:
        """True if an unknown word could hold anything.

        False if it is empty unless the environment sets it.
        """
        gap = word.gap
        return not gap or gap.kind != "outside" or (bool(self.trace.unread) and gap.name.isidentifier())

    @property
    def stray_flag_lines(self) -> list[Call]:
        """Lines of flags that bash runs as commands of their own, as after a missing backslash."""
        return [call for call in self.trace.calls if _is_stray(call)]

    def to_bytes(self) -> bytes:
        return self.text.encode(self.encoding)

    def with_text(self, text: str, budget: WorkBudget) -> "Script":
        return parse_script(self.name, text, self.environment, self.encoding, budget)


def read_script(source: str, environment: Mapping[str, str]) -> Script:
    """The file at `source`, or else the template of that name."""
    path = source if Path(source).is_file() else str(script_templates().get(source, source))
    text, encoding = read_text(path, "Give the path of a launch script.")
    return parse_script(source, text, environment, encoding)


def parse_script(
    name: str,
    text: str,
    environment: Mapping[str, str],
    encoding: str = "utf-8",
    budget: WorkBudget | None = None,
) -> Script:
    budget = budget or WorkBudget(Mark(name, 1))
    trace = ScriptTrace(lambda call: _is_launch(call) or _is_stray(call), budget)
    # The cycle collector would scan the mark of every character again and again, for a quarter of the time.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        Flow(trace).commands.start(name, text, environment)
    except RecursionError as error:
        raise budget.limit_error() from error
    finally:
        if budget.spent > MAX_WORK:
            gc.freeze()  # The script is refused, and one scan of its marks would take a fifth as long again.
        if was_collecting:
            gc.enable()
    calls = [call for call in trace.calls if not _is_stray(call)]
    launches = [call for call in calls if _mentions(call, r"--micro[-_]batch[-_]size")] or calls
    if not launches:
        raise _no_launch(name, trace)
    budget.mark = launches[-1].mark
    if len(launches) > _MAX_LAUNCHES:
        raise budget.limit_error()
    found = flags_of([call.words for call in launches], budget)
    for key in PATTERNS:
        if (flag := found.given.get(key)) and sum(len(word) + 1 for word in flag.words) > _MAX_PATTERN_CHARS:
            raise UnreadableError(
                f"{budget.mark.file}:{budget.mark.line}: --{key} has over {_MAX_PATTERN_CHARS:,} characters, "
                "the limit for a list or a pattern. Shorten it."
            )
    sizes = (world_size_of(call, budget) for call in launches)
    ranks = reduce(lambda a, b: either(a, b, launches[-1].mark, budget.spend), sizes)
    flags = found.given | {GPUS: Flag(Text.of(GPUS, launches[0].mark), [ranks])}
    return Script(name, text, encoding, environment, trace, launches, flags, found.unknown_words)


def _is_launch(call: Call) -> bool:
    return _mentions(call, rf"{_SIZE_FLAG.pattern}|\bpretrain_(gpt|bert|t5|mamba)\.py$")


def _is_stray(call: Call) -> bool:
    return bool(re.match(r"\s*--[a-z]", call.words[0].chars))


def _mentions(call: Call, pattern: str) -> bool:
    options = (mark.gap.options for word in call.words for mark in word.gaps if mark.gap)
    return any(re.search(pattern, text) for text in (*(word.chars for word in call.words), *options))


def _no_launch(name: str, trace: ScriptTrace) -> UnreadableError:
    if trace.unparsed:
        mark = trace.unparsed[0]
        return UnreadableError(f"{mark.file}:{mark.line}: This cannot be read as bash. Try `bash -n` on it.")
    fix = "Give the script that starts Megatron."
    if trace.unread:
        fix += (
            f" Line {trace.unread[0].line} runs code that dsbatch cannot read; "
            "--env NAME=VALUE can complete its path."
        )
    return UnreadableError(f"{name} runs no command with --micro-batch-size. {fix}")

"""A Megatron launch script: how its launch is recognised, and its flags as plain values."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from dsbatch.errors import UnreadableError
from dsbatch.jobs.megatron.arguments import GLOBAL, MICRO, NUMBERS, PATTERNS, Arguments
from dsbatch.jobs.scripts import script
from dsbatch.jobs.scripts.launcher import Way, on_nodes, program_index
from dsbatch.jobs.scripts.script import Reading, interpret, mentions, script_text
from dsbatch.jobs.shell.budget import WorkBudget
from dsbatch.jobs.shell.state import Call

_SIZE_FLAG = r"--((micro|global)[-_]batch|(tensor|pipeline)[-_]model[-_]parallel)[-_]size\b"
_PROGRAM = r"\bpretrain_(gpt|bert|t5|mamba)\.py$"
_OWN_FLAG = (
    r"--((tensor|pipeline|expert)[-_]model[-_]parallel[-_]size|train-(iters|samples|tokens)|lr-decay-style"
    r"|tokenizer-type|max-position-embeddings|use-distributed-optimizer|no-pipeline-parallel)\b"
)
"""Flags that only Megatron and its forks have. Many other programs have a --micro-batch-size."""
_MAX_PATTERN_CHARS = 2000
"""A plan parses each pattern again for every layout."""


@dataclass(frozen=True)
class Script(script.Script):
    size_flags = tuple(dict.fromkeys((MICRO, GLOBAL, *NUMBERS)))
    global_batch_flags = (GLOBAL,)
    config_flag = "deepspeed-config"

    def __post_init__(self) -> None:
        mark = self.launches[-1].mark
        for key in PATTERNS:
            if (flag := self.flags.get(key)) and sum(
                len(word) + 1 for word in flag.words
            ) > _MAX_PATTERN_CHARS:
                raise UnreadableError(
                    f"{mark.file}:{mark.line}: --{key} has over {_MAX_PATTERN_CHARS:,} characters, "
                    "the limit for a list or a pattern. Shorten it."
                )

    @classmethod
    def is_launch(cls, call: Call) -> bool:
        if mentions(call, _PROGRAM):
            return True
        if not mentions(call, _SIZE_FLAG) or mentions(call, r"--per[-_]device[-_]train[-_]batch[-_]size\b"):
            return False
        if mentions(call, rf"{_OWN_FLAG}|(?i:^[^-]*megatron)|\bpretrain_\w+\.py$"):
            return True
        if mentions(call, rf"--{MICRO}\b") and mentions(call, rf"--({GLOBAL}|seq-length|num-layers)\b"):
            return True
        words = call.words[program_index(call.words) :]
        given = {word.chars.partition("=")[0][2:] for word in words if word.chars.startswith("--")}
        return given <= {*NUMBERS, "deepspeed", "bf16", "fp16"}

    @classmethod
    def launches_in(cls, reading: Reading) -> list[Call]:
        calls = super().launches_in(reading)
        return [call for call in calls if mentions(call, r"--micro[-_]batch[-_]size")] or calls

    @classmethod
    def own_ways(cls, call: Call) -> Sequence[Way]:
        variables, names = call.environment, [posixpath.basename(word.chars) for word in call.words]
        if "NPROC_PER_NODE" in variables and "megatron" in names:
            return [on_nodes(variables.get("NNODES"), variables["NPROC_PER_NODE"])]
        return ()

    @cached_property
    def arguments(self) -> Arguments:
        values = {
            name: None if flag.gap else tuple(word.chars for word in flag.words)
            for name, flag in self.flags.items()
        }
        if self.is_wrapped:  # A wrapper's boolean flags take `true` or `false`, and it has its own defaults.
            values = {name: words for name, words in values.items() if words != ("false",)}
            values.setdefault("global-batch-size", None)
        return Arguments(values, is_open=self.is_open)

    @cached_property
    def is_wrapped(self) -> bool:
        """True if the flags go to a wrapper, such as ms-swift, which spells them with underscores."""
        spellings = (
            flag.name.chars for name, flag in self.flags.items() if re.match(_SIZE_FLAG, f"--{name}")
        )
        return not self.program.startswith("pretrain_") and any("_" in name for name in spellings)


def read_script(source: str, environment: Mapping[str, str]) -> Script:
    """The file at `source`, or else the template of that name."""
    text, encoding = script_text(source)
    return parse_script(source, text, environment, encoding)


def parse_script(
    name: str,
    text: str,
    environment: Mapping[str, str],
    encoding: str = "utf-8",
    budget: WorkBudget | None = None,
) -> Script:
    reading = interpret(name, text, environment, Script.is_launch, encoding, budget)
    if found := Script.of(reading):
        return found
    raise reading.no_launch_error("runs no Megatron command.", "Give the script that starts Megatron.")

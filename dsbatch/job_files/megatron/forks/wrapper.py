"""A program of no known fork that spells Megatron's flags with underscores. Its defaults are unknown."""

import re
from collections.abc import Sequence
from typing import ClassVar

from dsbatch.job_files.findings import Setting
from dsbatch.job_files.megatron.arguments import EXPERT_TP, GLOBAL, MICRO, MODEL_SIZES
from dsbatch.job_files.megatron.forks.base import Fork, Values
from dsbatch.job_files.scripts.script import mentions, program_of
from dsbatch.job_files.shell.state import Call

_SIZE_FLAG = r"^--((micro|global)_batch|(tensor|pipeline)_model_parallel)_size\b"
_SWITCH = re.compile(r"sequence-parallel|(use|account-for|overlap)-.*|.*-overlap|[fb][pf]16")


class Wrapper(Fork):
    name = "a wrapper of Megatron"
    defaults: ClassVar[Values] = {MICRO: None, GLOBAL: None}
    from_model: ClassVar[Sequence[str]] = (*MODEL_SIZES, EXPERT_TP)
    has_underscores = True
    default_connections: str | None = "1"

    def start(self, call: Call) -> int | None:
        return 0 if mentions(call, _SIZE_FLAG) and not program_of(call).startswith("pretrain_") else None

    def read(self, values: Values) -> Values:
        """A switch takes `true` or `false`."""
        states = {flag: (_state(flag, words), words) for flag, words in super().read(values).items()}
        return {flag: () if is_on else words for flag, (is_on, words) in states.items() if is_on is not False}

    def written(self, flag: str, value: Setting, given: Values) -> Setting:
        if not isinstance(value, bool):
            return value
        is_bare = given.get(flag) == ()
        return value if is_bare else str(value).lower()


def _state(flag: str, words: tuple[str, ...] | None) -> bool | None:
    """Whether a switch is on. None for a flag with another kind of value."""
    word = " ".join(words or ()).lower()
    others = {"1": True, "yes": True, "0": False, "no": False} if _SWITCH.fullmatch(flag) else {}
    return {"true": True, "false": False, **others}.get(word)

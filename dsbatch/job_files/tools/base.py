"""The interface that each tool implements."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar

from dsbatch.batch import Sizes, solve
from dsbatch.job_files.findings import GPUS, Finding, Setting
from dsbatch.job_files.scripts.launcher import Way
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import Text
from dsbatch.job_files.tools.options import UNKNOWN, Options, as_size

Rule = Callable[[Options], Iterable[Finding]]
"""A rule may raise `UnknownError`, which skips it. Its offers are proposals, and are tried before use."""

_PARALLEL = re.compile(r"parallel(ism)?_(size|degree)$|(^|_)([tcsp]p|ulysses|ring_attn)_(size|degree)$")
_GLOBAL_BATCH = re.compile(r"((global|total|effective|train|micro|macro|mini)_)*batch_size(_per_\w+)?")
_NOT_OF_TRAINING = re.compile(r"vllm|sglang|rollout|infer|teacher|eval")


class Tool:
    name: ClassVar[str]
    program: ClassVar[str] = ""
    """A pattern for the tool's command: a word of the launch, and the word after it."""
    batch_keys: ClassVar[Mapping[str, tuple[str, ...]]]
    """The keys of each size that the tool takes, by the size's name in `solve`. The usual key is first."""
    defaults: ClassVar[Mapping[str, int]] = {}
    split_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The keys of `pp`, `tp` and `cp`, which the world size is divided by."""
    other_sizes: ClassVar[tuple[str, ...]] = ()
    """The other keys that the tool's rules read, and that must be whole numbers."""
    dependent_keys: ClassVar[tuple[str, ...]] = ()
    """The keys that `dependent_changes` may give."""
    world_keys: ClassVar[tuple[str, ...]] = ()
    """The keys by which a settings file gives the world size."""
    converts_text: ClassVar[bool] = True
    """Whether the tool accepts a number in quotes."""
    has_settings_file: ClassVar[bool] = True
    extends_deepspeed: ClassVar[bool] = False
    """Whether the tool's settings file has DeepSpeed's keys at its top level."""

    def claims(self, options: Options) -> bool:
        """True if these settings are this tool's."""
        return False

    def rules(self) -> Sequence[Rule]:
        return ()

    def start_up_rules(self) -> Sequence[Rule]:
        """The rules on settings that exclude each other. A plan leaves out what they refuse."""
        return ()

    def refusal(self, options: Options) -> str | None:
        """Why dsbatch cannot judge this job, and what to do instead."""
        known = {*self.size_keys, *self.world_keys}
        for key in options.own_keys():
            if key in known or _NOT_OF_TRAINING.search(key):
                continue
            value = options.value(key)
            is_split = _PARALLEL.search(key) and (value is UNKNOWN or (as_size(value) or 1) > 1)
            if is_split or (_GLOBAL_BATCH.fullmatch(key) and value is not None):
                return (
                    f"has {key[:60]}, which dsbatch does not know for {self.name}, and which may change the "
                    "global batch. Check the job's DeepSpeed config instead, with --tp or --cp if needed."
                )
        return None

    def own_ways(self, call: Call, words: Sequence[Text]) -> Sequence[Way]:
        """How the tool counts its ranks where it launches them itself. `words` start at its command."""
        return ()

    def preset(self, section: str, name: str) -> dict[str, object] | None:
        """The settings of a DeepSpeed or accelerate file that the tool ships under this name."""
        return None

    @property
    def size_keys(self) -> tuple[str, ...]:
        groups = (*self.batch_keys.values(), *self.split_keys.values(), self.other_sizes)
        return tuple(key for keys in groups for key in keys)

    @property
    def resized_keys(self) -> tuple[str, ...]:
        """The keys that `generate` may write."""
        groups = (*self.batch_keys.values(), *self.split_keys.values(), self.dependent_keys, self.world_keys)
        return tuple(key for keys in groups for key in keys)

    def splits(self, options: Options) -> dict[str, int]:
        return {name: options.split(options.first(*keys)) for name, keys in self.split_keys.items()}

    def stated(self, options: Options) -> dict[str, int]:
        """The sizes that the job gives, or that the tool defaults to, as arguments for `solve`."""
        return {
            name: options.size(options.first(*keys), self.defaults.get(name))
            for name, keys in self.batch_keys.items()
        }

    def sizes(self, options: Options) -> Sizes:
        return solve(options.size(GPUS), **self.splits(options), **self.stated(options))

    def batch_changes(self, options: Options, sizes: Sizes) -> dict[str, Setting]:
        """The keys to write for the job to run with these sizes."""
        changes: dict[str, Setting] = {}
        for name, keys in self.batch_keys.items():
            key, size = options.first(*keys), getattr(sizes, name)
            if (options.is_open and not options.has(key)) or as_size(options.value(key)) != size:
                is_default = not options.has(key) and not options.is_open
                if not is_default or self.stated(options.changed(changes))[name] != size:
                    changes[key] = size
        return changes

    def dependent_changes(self, old: Options, new: Options) -> dict[str, Setting]:
        """The other keys that must follow a change of the sizes. Raises `SizeError` if they cannot."""
        return {}

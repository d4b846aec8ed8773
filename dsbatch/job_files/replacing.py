"""Whether `generate -o` may replace a file: it may if the two differ in nothing but sizes."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from dsbatch.errors import UnreadableError
from dsbatch.job_files.layout import PARALLEL_KEYS
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.text import Mark
from dsbatch.job_files.sizes import SIZE_NAMES
from dsbatch.job_files.syntax.document import Document, dotted, leaves, lookup
from dsbatch.job_files.syntax.reading import parse, read_text
from dsbatch.job_files.tools.registry import TOOLS

if TYPE_CHECKING:
    from dsbatch.job_files.scripts.script import LaunchScript

_RESIZED_PATHS = {
    *((key,) for key in (*SIZE_NAMES, "data_parallel_size", "num_machines")),
    *(path for paths in PARALLEL_KEYS.values() for path in paths),
    *(tuple(key.split(".")) for tool in TOOLS for key in tool.resized_keys),
}
_MAX_NAMED = 4


def check_replaceable(target: Path, output: "Document | LaunchScript") -> None:
    """Raise if `target` holds anything that would be lost with `output` in its place."""
    if not target.is_file():
        return
    lost = None
    with suppress(UnreadableError):
        text, encoding = read_text(str(target), "")
        if text == output.text or not text.strip():
            return
        if isinstance(output, Document):
            lost = _lost_keys(parse(str(target), text, encoding, output.syntax), output)
        else:
            lost = _lost_in_script(text, output)
    if lost is None:
        kind = "config" if isinstance(output, Document) else "script"
        raise UnreadableError(
            f"{target} is not a {kind} like the output, so -o does not replace it. Choose another path, "
            f"or resize that file itself with --base {target} --in-place."
        )
    if names := list(dict.fromkeys(lost)):
        listed = ", ".join(name[:60] for name in names[:_MAX_NAMED]) + (", …" if names[_MAX_NAMED:] else "")
        raise UnreadableError(
            f"{target} has settings that the output lacks ({listed}), so -o does not replace it. To change "
            f"only its sizes, give --base {target} --in-place. Otherwise delete it, or choose another path."
        )


def _lost_keys(old: Document, new: Document) -> list[str]:
    lost = []
    for path, value in leaves(old.data):
        is_size = path in _RESIZED_PATHS or path[-1] in SIZE_NAMES
        has_section = isinstance(lookup(new.data, *path[:-1]), dict)
        if not (is_size and has_section) and lookup(new.data, *path) != value:
            lost.append(dotted(path))
    return lost


def _lost_in_script(text: str, new: "LaunchScript") -> list[str] | None:
    """None if the text is no script of the same kind."""
    from dsbatch.job_files.scripts.effects import effects_of

    if not (old := new.with_text(text, WorkBudget(Mark(new.name, 1)))):
        return None
    sizes = (*new.resized_flags, *new.following_flags, *SIZE_NAMES)
    kept = set(effects_of(new, sizes))
    lost = [effect.name or effect.value for effect in effects_of(old, sizes) if effect not in kept]
    kept_lines = set(_lines_without_sizes(new.text))
    return lost + [line for line in _lines_without_sizes(text) if line not in kept_lines]


def _lines_without_sizes(text: str) -> Iterator[str]:
    """The lines that no edit changes. They show what starts no program, such as `source` and `#SBATCH`."""
    for line in (line.strip(" \t\\") for line in text.splitlines()):
        if line.startswith("#SBATCH"):
            if not re.search(r"\s(--(nodes|ntasks|tasks|gpus|gres)|-[NnG])", line):
                yield line
        elif line and not re.search(r"^#|=.*[0-9]|=.*\(\(|--|\s[0-9]|[0-9]$", line):
            yield line

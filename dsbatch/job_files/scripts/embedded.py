"""The DeepSpeed JSON that a script writes or names."""

import posixpath
from dataclasses import dataclass
from pathlib import Path

from dsbatch.errors import UnreadableError
from dsbatch.job_files.folders import first_file
from dsbatch.job_files.scripts.script import LaunchScript
from dsbatch.job_files.shell.budget import WorkBudget
from dsbatch.job_files.shell.commands import path_key, read_beside
from dsbatch.job_files.shell.text import GAP, Mark, Text
from dsbatch.job_files.sizes import SIZE_NAMES
from dsbatch.job_files.syntax.document import Document, KeyPath
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson

_MAX_CONFIGS, _MAX_CHARS = 16, 16 * 1024


@dataclass(frozen=True)
class Embedded:
    text: Text
    document: Document | None
    """The parsed JSON, with 1 in place of each unknown value; None if it cannot be parsed."""

    def value(self, *path: str) -> Text | None:
        span = self.document.spans.get(path) if self.document else None
        return self.text[span.start : span.end] if span else None

    def mark(self, path: KeyPath) -> Mark:
        spans = self.document.spans if self.document else {}
        while path and path not in spans:
            path = path[:-1]
        return self.text.marks[spans[path].key if path else 0]


def configs_of(script: LaunchScript) -> list[Embedded]:
    """The JSON that the launch names. If its path is uncertain, each one that the script writes."""
    if not (flag := script.flags.get(script.config_flag)):
        return []
    files, path = script.launches[-1].files, flag.value
    texts = [files[path_key(path)]] if path_key(path) in files else []
    basename = posixpath.basename(path.chars) if path.is_known else None
    for name, text in files.items() if not texts else ():
        is_near = basename in (None, posixpath.basename(name))
        texts += [text] if is_near and any(key in text.chars for key in SIZE_NAMES) else []
    if not texts and (saved := _saved(script, path, WorkBudget(flag.mark))):
        texts = [saved]
    if len(texts) > _MAX_CONFIGS or sum(map(len, texts)) > _MAX_CHARS:
        mark = script.launches[-1].mark
        raise UnreadableError(
            f"{mark.file}:{mark.line}: The DeepSpeed JSON is past the limit for a script, which is "
            f"{_MAX_CHARS // 1024} KiB in up to {_MAX_CONFIGS} files. "
            "Check the JSON by itself, and the script with a shorter one."
        )
    return [Embedded(text, _parsed(text)) for text in texts if text]


def _saved(script: LaunchScript, path: Text, budget: WorkBudget) -> Text | None:
    if not (path.is_known and script.launch_folders):
        return read_beside(Path(script.name).parent, path, budget)
    found = first_file(script.launch_folders, path.chars)
    return read_beside(Path(), Text.of(found, budget.mark), budget) if found else None


def _parsed(text: Text) -> Document | None:
    try:
        return parse_hjson("The JSON", text.chars.replace(GAP, "1"))
    except UnreadableError:
        return None


def inputs_of(script: LaunchScript) -> set[str]:
    """The other files on disk that the script's launch depends on."""
    configs = {config.text.marks[0].file for config in configs_of(script)}
    return (script.trace.files_read | configs) - {script.name}

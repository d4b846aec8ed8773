"""Checks of a file's encoding, syntax, duplicate keys and unfilled placeholders."""

import json
import re
from collections.abc import Iterator

from dsbatch.job_files.deepspeed.schema import PLACEHOLDER, shown
from dsbatch.job_files.findings import Finding, Level
from dsbatch.job_files.syntax.document import Document, dotted, texts


def form_findings(document: Document, *, is_for_trainer: bool, is_embedded: bool) -> Iterator[Finding]:
    if document.encoding != "utf-8":
        saved = "an 8-bit code page" if document.encoding == "latin-1" else document.encoding[:6].upper()
        yield Finding(
            "error", (), f"The file is saved as {saved}, which DeepSpeed cannot read.", "Save it as UTF-8."
        )
    elif is_embedded:
        return
    elif document.syntax == "yaml":
        cause = "DeepSpeed does not read YAML from a path."
        yield Finding("note", (), cause, "Your script must load it, and pass the dict as config.")
    elif is_for_trainer:
        try:
            json.loads(document.text)
        except json.JSONDecodeError as error:
            cause = (
                f"The Hugging Face Trainer reads strict JSON, and would stop on line {error.lineno}, "
                "although DeepSpeed accepts the file."
            )
            yield Finding("warning", (), cause, "Remove any comment, trailing comma or byte-order mark.")


def duplicate_findings(document: Document) -> Iterator[Finding]:
    for path, hidden in document.duplicates:
        cause = f"{dotted(path)} is a duplicate key, first given on line {document.line_at(hidden.key)}."
        yield Finding("error", path, cause, "DeepSpeed refuses that: keep one.")


def placeholder_findings(document: Document) -> Iterator[Finding]:
    """Find unfilled template placeholders under any key.

    In a quoted string only `${name}` and `{{ name }}` count, as a word such as "INFO" may be a real value.
    """
    for path, text in texts(document.data):
        span = document.spans.get(path)
        is_bare = document.syntax == "hjson" and span and document.text[span.start] not in "\"'"
        if PLACEHOLDER.search(text[:200]) if is_bare else re.fullmatch(r"\$\{\w+\}|\{\{ *\w+ *\}\}", text):
            level: Level = (
                "error" if path[0] in ("optimizer", "scheduler") and path[1:2] == ("params",) else "warning"
            )
            cause = f"{dotted(path)} looks like an unfilled placeholder, {shown(text)}."
            yield Finding(
                level, path, cause, "Fill it in, or check the file that your script makes from this."
            )

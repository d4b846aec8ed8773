"""Batch keys that DeepSpeed would silently ignore, because they are misspelt or in the wrong section."""

import re
from collections.abc import Iterator
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.errors import nearest_word
from dsbatch.jobs.document import Document, dotted
from dsbatch.jobs.findings import Finding
from dsbatch.jobs.schema import is_typed_section
from dsbatch.jobs.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY, SIZE_NAMES

# What other tools call the same sizes, with everything but letters taken out.
_OTHER_NAMES = (
    (re.compile(r"(train)?(microbatch(size)?(pergpu|perdevice)?|batchsizeper(gpu|device))"), MICRO_KEY),
    (re.compile(r"per(device|gpu)(train)?batchsize"), MICRO_KEY),
    (re.compile(r"(grad(ient)?)?acc(um(ulat(ion|e))?)?(steps?|gradbatches)?|gas"), ACCUMULATION_KEY),
    (re.compile(r"(global|total|train(ing)?)?(train)?batch(size)?"), GLOBAL_KEY),
)
_LETTERS = {re.sub("[^a-z]", "", key): key for key in SIZE_NAMES}
_OTHER_USES = re.compile(r"(eval|val|test|max|min|infer|predict|managed|gen)")


def spelling_findings(document: Document, sizes: Sizes | None) -> Iterator[Finding]:
    config = document.data
    outcome = f": the global batch will be {sizes.global_batch}." if sizes else "."
    for key in config:
        if key not in SIZE_NAMES and (meant := _intended_key(key, config)):
            fix = (
                f'Delete it, as the file has "{meant}" too.'
                if meant in config
                else f'Did you mean "{meant}"?'
            )
            yield Finding("warning", (key,), f'DeepSpeed ignores "{key[:60]}"{outcome}', fix)
    for path in document.spans:
        is_stray = len(path) > 1 and path[-1] in SIZE_NAMES and path[-1] not in config
        if is_stray and path[0] not in ("autotuning", "dsbatch") and not is_typed_section(path[0]):
            cause = f"DeepSpeed does not read {path[-1]} inside {dotted(path[:-1])}{outcome}"
            yield Finding("warning", path, cause, "Move it to the top level.")


def _intended_key(key: str, config: dict[str, Any]) -> str | None:
    letters = re.sub("[^a-z]", "", key[:60].lower())
    if _OTHER_USES.match(letters) or isinstance(config[key], dict | list | bool):
        return None
    for pattern, meant in _OTHER_NAMES:
        if pattern.fullmatch(letters) and letters not in _LETTERS and letters != "acc":
            return (
                None if meant in config else meant
            )  # If the real key is there too, this one is the script's.
    near = nearest_word(letters, _LETTERS, 0.85)
    return _LETTERS[near] if near else None

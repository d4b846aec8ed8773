"""Keys and names that DeepSpeed would ignore or refuse, because they are misspelt or in the wrong section."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dsbatch.batch import Sizes
from dsbatch.errors import nearest_word
from dsbatch.job_files.deepspeed import known_names
from dsbatch.job_files.deepspeed.schema import is_typed_section, schema
from dsbatch.job_files.deepspeed.startup.launch import NEWEST, installed_release
from dsbatch.job_files.findings import Finding, Level
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY, SIZE_NAMES
from dsbatch.job_files.syntax.document import Document, KeyPath, dotted, lookup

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
    yield from _batch_key_findings(document, sizes)
    for rule in (_top_level_findings, _section_findings, _optimizer_findings, _scheduler_findings):
        yield from rule(document.data)
    yield from _communication_findings(document.data)


def _batch_key_findings(document: Document, sizes: Sizes | None) -> Iterator[Finding]:
    config = document.data
    outcome = f": the global batch will be {sizes.global_batch}." if sizes else "."
    for key in config:
        if key not in SIZE_NAMES and (meant := _intended_key(key, config)):
            yield Finding("warning", (key,), f'DeepSpeed ignores "{key[:60]}"{outcome}', _fix(meant, config))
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


def _top_level_findings(config: dict[str, Any]) -> Iterator[Finding]:
    """A script may keep keys of its own in the config, so only one that is close to DeepSpeed's is named."""
    known = {*known_names.SETTINGS, *known_names.SECTIONS, *schema()["properties"]}
    for key, value in config.items():
        names = known_names.SECTIONS if isinstance(value, dict) else known_names.SETTINGS
        if key not in known and (meant := _meant(key, names)) and meant not in SIZE_NAMES:
            yield Finding("warning", (key,), f'DeepSpeed ignores "{key[:60]}".', _fix(meant, config))


def _section_findings(config: dict[str, Any]) -> Iterator[Finding]:
    for path, names in (known_names.LENIENT_SECTIONS | known_names.STRICT_SECTIONS).items():
        section = _section(config, path)
        for key in section:
            if key not in names and (meant := _meant(key, names)):
                is_refused = path in known_names.STRICT_SECTIONS and section[key] != "auto"
                cause = f'DeepSpeed {"refuses" if is_refused else "ignores"} "{key[:60]}" in {dotted(path)}.'
                yield Finding("error" if is_refused else "warning", (*path, key), cause, _fix(meant, section))


def _optimizer_findings(config: dict[str, Any]) -> Iterator[Finding]:
    if not isinstance(name := lookup(config, "optimizer", "type"), str):
        return
    own: tuple[str, ...] = known_names.OWN_OPTIMIZERS
    if installed_release() < NEWEST:
        own += known_names.REMOVED_OPTIMIZERS
    if name.lower() not in map(str.lower, own) and name not in known_names.TORCH_OPTIMIZERS:
        cause = f'DeepSpeed has no optimizer "{name[:60]}"'
        yield _unknown_name(config, ("optimizer", "type"), cause, name, (*own, *known_names.TORCH_OPTIMIZERS))
        return
    for key in _section(config, ("optimizer", "params")):
        if key not in known_names.OPTIMIZER_PARAMS and _meant(key, known_names.OPTIMIZER_PARAMS):
            cause = f'{name} has no parameter "{key[:60]}"'
            yield _unknown_name(
                config, ("optimizer", "params", key), cause, key, known_names.OPTIMIZER_PARAMS
            )


def _scheduler_findings(config: dict[str, Any]) -> Iterator[Finding]:
    name = lookup(config, "scheduler", "type")
    if not isinstance(name, str) or name in known_names.TORCH_SCHEDULERS:
        return
    if not (parameters := known_names.OWN_SCHEDULERS.get(name)):
        cause = f'DeepSpeed has no scheduler "{name[:60]}"'
        names = (*known_names.OWN_SCHEDULERS, *known_names.TORCH_SCHEDULERS)
        yield _unknown_name(config, ("scheduler", "type"), cause, name, names)
        return
    for key, value in _section(config, ("scheduler", "params")).items():
        path = ("scheduler", "params", key)
        if key not in parameters:
            yield _unknown_name(config, path, f'{name} has no parameter "{key[:60]}"', key, parameters)
        elif key == "warmup_type" and isinstance(value, str) and value not in known_names.WARMUP_TYPES:
            cause = f'DeepSpeed has no warmup_type "{value[:60]}", and uses "log".'
            yield Finding("warning", path, cause, 'Give "log" or "linear".')


def _communication_findings(config: dict[str, Any]) -> Iterator[Finding]:
    for key in ("communication_data_type", "seq_parallel_communication_data_type"):
        if isinstance(name := config.get(key), str) and name.lower() not in known_names.COMMUNICATION_TYPES:
            cause = f'DeepSpeed refuses "{name[:60]}" as {key}.'
            yield Finding("error", (key,), cause, _choices(known_names.COMMUNICATION_TYPES))


def _unknown_name(
    config: dict[str, Any], path: KeyPath, cause: str, name: str, known: Sequence[str]
) -> Finding:
    """DeepSpeed stops at an optimizer or a scheduler that it cannot build, unless the script passes its own.

    Such a script may read the section itself, so a name that is not close to one of DeepSpeed's is a warning.
    """
    meant = _meant(name, known, min_similarity=0.8)
    is_of_other_scheduler = any(name in parameters for parameters in known_names.OWN_SCHEDULERS.values())
    is_job = "dsbatch" in config
    ending = "." if is_job else f", so the job stops unless the script passes its own {path[0]}."
    level: Level = "error" if is_job or (meant and not is_of_other_scheduler) else "warning"
    return Finding(level, path, cause + ending, f'Did you mean "{meant}"?' if meant else _choices(known))


def _meant(word: str, known: Iterable[str], min_similarity: float = 0.85) -> str | None:
    """The known name that `word` misspells. A key such as `_fp16` or `#fp16` is turned off on purpose."""
    if not word.lstrip()[:1].isalnum():
        return None
    letters, names = _letters(word), {_letters(name): name for name in known}
    shuffled = (name for name in names if sorted(name) == sorted(letters))
    near = nearest_word(letters, names, min_similarity) or next(shuffled, None)
    return names[near] if near else None


def _letters(word: str) -> str:
    return re.sub("[^a-z0-9]", "", word[:60].lower())


def _section(config: dict[str, Any], path: KeyPath) -> dict[str, Any]:
    section = lookup(config, *path)
    return section if isinstance(section, dict) else {}


def _fix(meant: str, section: dict[str, Any]) -> str:
    return f'Delete it, as the file has "{meant}" too.' if meant in section else f'Did you mean "{meant}"?'


def _choices(known: Sequence[str]) -> str:
    return f"Use one of: {', '.join(known)}."

"""Check a tool's job by that tool's rules, and check that the files that it names agree with it."""

import math
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from dsbatch.batch import SizeError, data_parallel, divisors
from dsbatch.errors import UnreadableError
from dsbatch.job_files.deepspeed import rules
from dsbatch.job_files.deepspeed.schema import shown
from dsbatch.job_files.findings import GPUS, Finding, Offer, Placed, error, in_order, within
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.offers import gpu_counts, nearest_first, setting, with_working_offers
from dsbatch.job_files.shell.text import Mark
from dsbatch.job_files.syntax.document import Document, dotted
from dsbatch.job_files.syntax.values import UnknownError
from dsbatch.job_files.tools.base import Rule, Tool
from dsbatch.job_files.tools.job import ToolJob
from dsbatch.job_files.tools.options import DEEPSPEED, UNKNOWN, Options, as_size
from dsbatch.units import counted

_SPLITS = {"pp": "pipeline", "tp": "tensor", "cp": "context"}


def job_findings(job: ToolJob, given: dict[str, int]) -> list[Placed]:
    """Every finding about the job, with the `given` keys in place of its own."""
    options = job.options.changed(given)

    def judge(offer: Offer) -> list[Finding]:
        return size_findings(job.tool, options.changed(dict(offer)))

    findings = [with_working_offers(finding, judge) for finding in judge(())]
    findings += _overridden(job, given)
    placed = [(finding, options.mark_of(finding.path)) for finding in findings]
    return in_order([*placed, *job.findings, *_form_findings(job, options)])


def given_by(job: ToolJob, layout: Layout) -> dict[str, int]:
    """The layout on dsbatch's command line, as the tool's keys."""
    given = {GPUS: layout.gpus} if layout.gpus else {}
    for name, word in _SPLITS.items():
        size = getattr(layout, name)
        keys = job.tool.split_keys.get(name)
        if size and keys:
            key = job.options.first(*keys)
            given |= {key: size} if size > 1 or job.options.value(key) else {}
        elif size and size > 1:
            raise UnreadableError(
                f"{job.name}: {job.tool.name} has no {word} parallelism. Leave out --{name}."
            )
    return given


def size_findings(tool: Tool, options: Options) -> list[Finding]:
    """Every finding that a change of the job's sizes may affect. Their offers are still only proposals."""
    found = list(_invalid_values(tool, options))
    all_rules: list[Rule] = [
        partial(_equation_findings, tool),
        *tool.rules(),
        *tool.start_up_rules(),
        _startup_findings,
    ]
    for rule in all_rules:
        with suppress(UnknownError, SizeError):
            found += rule(options)
    return found


def _invalid_values(tool: Tool, options: Options) -> Iterator[Finding]:
    splits = {key for keys in tool.split_keys.values() for key in keys}
    for key in tool.size_keys:
        value = options.value(key)
        if (
            value is None
            or value is UNKNOWN
            or key.startswith(DEEPSPEED + ".")
            or (value == 0 and key in splits)
        ):
            continue
        if not (size := as_size(value)):
            yield error(key, f"{key} is {shown(value)}.", fix="Give a whole number from 1 up.")
        elif isinstance(value, str) and not tool.converts_text:
            yield error(key, f"{key} is {shown(value)}, and {tool.name} needs a number.", setting(key, size))


def _equation_findings(tool: Tool, options: Options) -> Iterator[Finding]:
    gpus = options.size(GPUS)
    splits = tool.splits(options)
    keys = {name: options.first(*keys) for name, keys in tool.split_keys.items()}
    try:
        data_parallel(gpus, **splits)
        tool.sizes(options)
    except SizeError as cause:
        if gpus % (replica := math.prod(splits.values())):
            split_keys = [key for name, key in keys.items() if splits[name] > 1 and options.has(key)]
            offers = (setting(key, *nearest_first(divisors(gpus), options.split(key))) for key in split_keys)
            yield error(next(iter(split_keys), GPUS), cause.cause, gpu_counts(gpus, replica), *offers)
        else:
            changes = tuple(tuple(tool.batch_changes(options, sizes).items()) for sizes in cause.nearest)
            key = options.first(*(key for keys in tool.batch_keys.values() for key in keys))
            fitting = setting(GPUS, *filter(None, [cause.fitting_gpus]))
            yield replace(error(key, cause.cause, changes, fitting), nearest=cause.nearest)


def _startup_findings(options: Options) -> Iterator[Finding]:
    if isinstance(config := options.value(DEEPSPEED), dict):
        _, findings = rules.launch_findings(config, Layout(options.gpus), None, has_valid_sizes=False)
        yield from (within(DEEPSPEED, finding) for finding in findings)


def _overridden(job: ToolJob, given: dict[str, int]) -> Iterator[Finding]:
    for key, size in given.items():
        stated = job.options.gpus if key == GPUS else as_size(job.options.value(key))
        if stated not in (None, size):
            subject = (
                f"The job launches {counted(stated or 0, 'rank')}"
                if key == GPUS
                else f"{key} is {stated} in the job"
            )
            cause = f"{subject}, but the sizes are checked for {size}."
            yield Finding("warning", tuple(key.split(".")), cause, "Make them agree.")


def _form_findings(job: ToolJob, options: Options) -> Iterator[Placed]:
    if settings := job.settings:
        for path, hidden in settings.duplicates:
            line = settings.line_at(hidden.key)
            cause = f"{dotted(path)} is also given on line {line}, and the last one counts."
            yield Finding("warning", path, cause, "Keep one."), Mark(settings.name, settings.line(path))
        if settings.encoding != "utf-8":
            cause = f"The file is not saved as UTF-8, which {job.tool.name} expects."
            yield Finding("warning", (), cause, "Save it as UTF-8."), Mark(settings.name, 1)
    if not isinstance(script := job.source, Document):
        from dsbatch.job_files.scripts.checking import shell_findings

        yield from shell_findings(script)
        unknown = [key for key in job.tool.size_keys if options.value(key) is UNKNOWN]
        if options.gpus is None:
            unknown.append(GPUS)
        for key in unknown:
            path = tuple(key.split("."))
            yield Finding("warning", path, *why_unknown(job, key)), options.mark_of(path)


def why_unknown(job: ToolJob, key: str) -> tuple[str, str]:
    """The cause and the fix for a key that `Options.size` cannot give."""
    value = job.options.value(key)
    if key != GPUS and value is not None and value is not UNKNOWN:
        return f"{key} is {shown(value)}.", "Give a whole number from 1 up."
    if not isinstance(job.source, Document):
        if key != GPUS and value is None and job.options.is_open and not job.source.is_open:
            return f"{key} is unknown, as the job's settings file was not read.", "Give that file instead."
        return job.source.why_unknown(key.replace("_", "-"))
    if key == GPUS:
        return "The number of GPUs is unknown.", "Give --gpus."
    return f"The file has no {key}.", "Give the file that has it."

"""Check the DeepSpeed JSON of a Megatron-DeepSpeed script, which must agree with its flags."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from dsbatch.batch import SizeError
from dsbatch.job_files.deepspeed.checking import check_content
from dsbatch.job_files.deepspeed.rules import judge_of, zero_stage
from dsbatch.job_files.deepspeed.spelling import spelling_findings
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.layout import Layout
from dsbatch.job_files.megatron.arguments import GLOBAL, MICRO, Arguments
from dsbatch.job_files.megatron.rules import sizes_of
from dsbatch.job_files.megatron.script import Script
from dsbatch.job_files.offers import with_working_offers
from dsbatch.job_files.scripts.embedded import Embedded, configs_of
from dsbatch.job_files.shell.text import Mark, Text
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY, MICRO_KEY, SIZE_NAMES, size_keys
from dsbatch.job_files.syntax.document import Document
from dsbatch.job_files.syntax.values import UnknownError, size_of

CONFIG_FLAG = Script.config_flag


def config_findings(script: Script, arguments: Arguments) -> Iterator[tuple[Finding, Mark]]:
    configs = configs_of(script)
    if (flag := script.flags.get(CONFIG_FLAG)) and not any(
        each.document or each.text.is_known for each in configs
    ):
        cause = "The DeepSpeed JSON could not be found or read."
        yield (
            Finding("note", (CONFIG_FLAG,), cause, "Its batch sizes must agree with the flags."),
            flag.name.marks[0],
        )
    for config in configs:
        if config.document:
            yield from (
                (each, config.mark(each.path))
                for each in _findings(script, config, config.document, arguments)
            )
        elif config.text.is_known:
            cause = "The DeepSpeed JSON cannot be parsed."
            yield Finding("error", (CONFIG_FLAG,), cause, "Is a variable in it empty?"), config.mark(())


def _findings(
    script: Script, config: Embedded, document: Document, arguments: Arguments
) -> Iterator[Finding]:
    data, findings = check_content(document)
    judge = judge_of(data, Layout(None), has_valid_sizes=False)
    findings = [with_working_offers(each, judge) for each in findings]
    for finding in (*findings, *spelling_findings(document, None)):
        if (config.value(*finding.path) or Text()).is_known:
            # Megatron-DeepSpeed's forks run on old releases of DeepSpeed, which have other keys.
            yield finding if finding.path[0] in SIZE_NAMES else replace(finding, level="warning")
    stated = {key: size_of(text.chars) for key in SIZE_NAMES if (text := config.value(key))}
    if not stated.keys() & {GLOBAL_KEY, MICRO_KEY}:
        yield Finding(
            "error", (), f"The JSON has neither {GLOBAL_KEY} nor {MICRO_KEY}.", "DeepSpeed needs one."
        )
    conflicts = list(_conflicts(stated, arguments))
    yield from conflicts
    with suppress(UnknownError, SizeError):
        sizes = size_keys(sizes_of(arguments))
        implies_one = ACCUMULATION_KEY not in stated and stated.keys() == {GLOBAL_KEY}
        given = 1 if implies_one else stated.get(ACCUMULATION_KEY)
        if given and not conflicts and given != (count := sizes[ACCUMULATION_KEY]):
            cause = f"The JSON gives accumulation {given}, and the flags {count}."
            yield Finding("error", (ACCUMULATION_KEY,), cause, f"Set {ACCUMULATION_KEY} to {count}.")
    with suppress(UnknownError):
        is_pipeline = arguments.pp > 1 or script.program == "pretrain_gpt.py"
        if zero_stage(data) > 1 and arguments.has_deepspeeds_pipeline and is_pipeline:
            cause = f"ZeRO stage {zero_stage(data)} cannot run on DeepSpeed's pipeline engine."
            fix = "Use stage 0 or 1, or one pipeline stage with --no-pipeline-parallel."
            yield Finding("error", ("zero_optimization", "stage"), cause, fix)


def _conflicts(stated: dict[str, int | None], arguments: Arguments) -> Iterator[Finding]:
    for key, flag, outcome in (
        (GLOBAL_KEY, GLOBAL, "The flag silently overrides the JSON."),
        (MICRO_KEY, MICRO, "DeepSpeed would compute the wrong accumulation."),
    ):
        with suppress(UnknownError, SizeError):
            size = arguments.number(flag) or sizes_of(arguments).global_batch
            if stated.get(key) not in (None, size):
                cause = f"The JSON has {key} {stated[key]}, but --{flag} is {size}. {outcome}"
                yield Finding(
                    "error", (key,), cause, "Take both from one variable, or run `dsbatch generate --base`."
                )

"""The job that a launch script starts: Megatron's, or a tool's."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace

from dsbatch.errors import UnreadableError
from dsbatch.job_files.findings import GPUS, Finding
from dsbatch.job_files.scripts import launcher
from dsbatch.job_files.scripts.embedded import configs_of
from dsbatch.job_files.scripts.flags import Flag, flags_of
from dsbatch.job_files.scripts.script import ShellScript
from dsbatch.job_files.shell.commands import path_key
from dsbatch.job_files.shell.text import Mark, Text
from dsbatch.job_files.syntax.document import Document
from dsbatch.job_files.syntax.values import size_of
from dsbatch.job_files.tools.job import ToolJob, linked_job, tool_of
from dsbatch.job_files.tools.linked import Links
from dsbatch.job_files.tools.options import ACCELERATE, DEEPSPEED, UNKNOWN, Options, options_of, word_value
from dsbatch.job_files.tools.registry import TOOLS
from dsbatch.job_files.tools.tool_script import ToolScript, is_certain_launch, named_tool, settings_word
from dsbatch.job_files.tools.trainer import Trainer


def job_of_script(script: ToolScript) -> ToolJob:
    call = script.launches[-1]
    named = {each and each[0] for each in map(named_tool, script.launches)}
    if len(named) > 1:
        raise UnreadableError(f"{script.name} launches jobs of several tools. Give a script with one.")
    tool, start = named.pop(), ToolScript.program_start(call) or 0
    links = Links(
        tool or Trainer(),
        script.name,
        inputs=set(script.trace.files_read),
        launch_folders=script.launch_folders,
    )
    options = replace(
        _of_flags({name: flag for name, flag in script.flags.items() if name != GPUS}, call.mark),
        gpus=size_of(script.world.total.chars),
        program=" ".join(
            word.chars for word in call.words[start : start + 2] if not word.chars.startswith("-")
        ),
        is_open=script.is_open,
        environment={name: text.chars for name, text in call.environment.items()},
    )
    options, settings = _with_settings(script, options, links)
    options = replace(options, marks={**options.marks, (GPUS,): script.mark_of(GPUS)})
    claimant = tool_of(options)
    if not (tool or claimant or is_certain_launch(call)) or (
        claimant and claimant.extends_deepspeed and not tool
    ):
        raise no_launch_error(script)
    links.tool = tool = tool or claimant or Trainer()
    options = links.followed(_with_written_config(script, options, links), _accelerate_flags(script, start))
    return linked_job(tool, script, options, settings, links)


def no_launch_error(reading: ShellScript) -> UnreadableError:
    names = ", ".join(tool.name for tool in TOOLS if tool.program)
    return reading.no_launch_error(
        f"launches no job of a kind that dsbatch knows: Megatron, {names}.",
        "If its program uses DeepSpeed, give the DeepSpeed config.",
    )


def _of_flags(flags: Mapping[str, Flag], launch: Mark) -> Options:
    values = {name.replace("-", "_"): _value(flag) for name, flag in flags.items() if name != ACCELERATE}
    marks = {
        tuple(name.replace("-", "_").split(".")): flag.mark if flag.mark.line else launch
        for name, flag in flags.items()
    }
    return Options({}, {(): launch, **marks}).with_values(values)


def _value(flag: Flag) -> object:
    if len(flag.words) > 1 and "modules" in flag.name.chars and not flag.gap:  # LoRA's lists.
        return [word.chars for word in flag.words] if all(word.is_known for word in flag.words) else UNKNOWN
    return UNKNOWN if flag.gap else word_value(flag.value.chars) if flag.words else True


def _with_settings(script: ToolScript, flags: Options, links: Links) -> tuple[Options, Document | None]:
    """The options of the settings file that the launch names, overridden by the flags."""
    words = [settings_word(call) for call in script.launches]
    if (word := words[-1]) is None:
        return flags, None
    mark = word.marks[0] if word and word.marks[0].line else script.launches[-1].mark
    is_written = path_key(word) in script.launches[-1].files
    if is_written or not word.is_known or any(each is None or each.chars != word.chars for each in words):
        cause = "The job's settings file is unknown, as it depends on how the script runs."
        links.findings.append((Finding("warning", (), cause, "Check that file itself."), mark))
        return replace(flags, is_open=True), None
    if not (document := links.read(word.chars, mark, "The settings file")):
        return replace(flags, is_open=True), None
    own = options_of(document)
    return replace(flags, data=own.data, marks={**own.marks, **flags.marks}).with_values(flags.data), document


def _with_written_config(script: ToolScript, options: Options, links: Links) -> Options:
    """Follow `--deepspeed` to a config that the script writes, or whose folder is unknown."""
    if not (flag := script.flags.get(DEEPSPEED)):
        return options
    if not options.value(DEEPSPEED) or (
        flag.value.is_known and path_key(flag.value) not in script.launches[-1].files
    ):
        return options
    configs = configs_of(script)
    if len(configs) != 1 or not (document := configs[0].document):
        cause = "The DeepSpeed config is unknown, as it depends on how the script runs."
        links.findings.append(
            (Finding("warning", (DEEPSPEED,), cause, "Check that file itself."), flag.name.marks[0])
        )
        return options.with_values({DEEPSPEED: UNKNOWN})
    config = configs[0]
    links.inputs |= {config.mark(()).file} - {script.name}
    return links.with_config(
        options, document, config.mark, lambda path: (config.value(*path) or Text()).is_known
    )


def _accelerate_flags(script: ToolScript, start: int) -> Options | None:
    call = script.launches[-1]
    words = call.words[:start]
    if not any(posixpath.basename(word.chars) in launcher.ACCELERATE for word in words):
        return None
    return _of_flags(flags_of([words], script.trace.budget).given, call.mark)

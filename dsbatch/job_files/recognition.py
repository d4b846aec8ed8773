"""Tell the kind of a job file, so that it is never judged by another tool's rules."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsbatch.errors import UnreadableError
from dsbatch.job_files.deepspeed import accelerate
from dsbatch.job_files.deepspeed.schema import schema
from dsbatch.job_files.deepspeed.spelling import spelling_findings
from dsbatch.job_files.sizes import GLOBAL_KEY, MICRO_KEY
from dsbatch.job_files.syntax.document import Document, lookup
from dsbatch.job_files.syntax.reading import is_script, read_document
from dsbatch.job_files.tools.job import ToolJob, job_of_document, tool_of
from dsbatch.job_files.tools.options import options_of
from dsbatch.job_files.tools.registry import TOOLS

if TYPE_CHECKING:
    from dsbatch.job_files.megatron.script import Script

_ONLY_DEEPSPEED = {
    MICRO_KEY,
    "zero_optimization",
    "zero_allow_untested_optimizer",
    "steps_per_print",
    "prescale_gradients",
    "wall_clock_breakdown",
    "flops_profiler",
}


def open_job(
    source: str, environment: Mapping[str, str], accelerate_config: str = ""
) -> "Document | ToolJob | Script":
    """A config, a tool's job or a Megatron script. Raises `UnreadableError` for any other kind of file."""
    job = open_script(source, environment) if is_script(source) else recognised(read_document(source))
    if not accelerate_config:
        return job
    if not isinstance(job, ToolJob) or not isinstance(job.source, Document):
        raise UnreadableError(
            f"--accelerate-config is for a tool's settings file, which {source} is not. Drop it."
        )
    if not Path(accelerate_config).is_file():
        raise UnreadableError(f"--accelerate-config {accelerate_config} is not a file. Check the path.")
    return job_of_document(job.tool, job.source, accelerate_config)


def open_script(source: str, environment: Mapping[str, str]) -> "Script | ToolJob":
    # Only a script pays for importing the shell reader.
    from dsbatch.job_files.megatron.script import Script
    from dsbatch.job_files.scripts.script import interpret, script_text
    from dsbatch.job_files.tools.script_job import job_of_script, no_launch_error
    from dsbatch.job_files.tools.tool_script import ToolScript

    text, encoding = script_text(source)
    reading = interpret(
        source,
        text,
        environment,
        lambda call: Script.is_launch(call) or ToolScript.is_launch(call),
        encoding,
    )
    if megatron := Script.of(reading):
        return megatron
    if script := ToolScript.of(reading):
        return job_of_script(script)
    raise no_launch_error(reading)


def recognised(document: Document) -> Document | ToolJob:
    data = document.data
    if "dsbatch" in data or accelerate.root_of(document):
        return document
    tool, is_config = tool_of(options_of(document)), _has_deepspeeds_own_keys(data)
    if tool and (tool.extends_deepspeed or not is_config):
        return job_of_document(tool, document)
    if is_config or _has_mostly_known_keys(document):
        return document
    if "distributed_type" in data:
        raise UnreadableError(
            f"{document.name} is an accelerate config without DeepSpeed, and has no batch sizes. "
            "Give the script that launches with it."
        )
    names = ", ".join(each.name for each in TOOLS if each.has_settings_file)
    raise UnreadableError(
        f"{document.name} is of no kind that dsbatch knows, so it is neither judged nor edited. "
        f"Give a DeepSpeed or accelerate config, a launch script, or the settings of one of: {names}."
    )


def open_megatron_script(source: str, environment: Mapping[str, str]) -> "Script":
    """For the commands that take no other kind of script."""
    if isinstance(job := open_script(source, environment), ToolJob):
        raise unsupported(job)
    return job


def unsupported(job: ToolJob) -> UnreadableError:
    return UnreadableError(
        f"{job.name} is a job for {job.tool.name}, which only check, generate and plan take. "
        "To size its batches by measurement, put `dsbatch run --` before its command."
    )


def _has_deepspeeds_own_keys(data: dict[str, Any]) -> bool:
    sections = (("fp16", "enabled"), ("bf16", "enabled"), ("optimizer", "params"), ("scheduler", "params"))
    has_section = any(lookup(data, *path) is not None for path in sections)
    return bool(data.keys() & _ONLY_DEEPSPEED) or (has_section and GLOBAL_KEY in data)


def _has_mostly_known_keys(document: Document) -> bool:
    """Many tools share some of DeepSpeed's keys. YAML needs more, as few DeepSpeed configs are YAML."""
    keys = document.data.keys() - {"$schema"}
    known = keys & schema()["properties"].keys()
    if document.syntax == "yaml":
        return not keys or (GLOBAL_KEY in known and 4 * len(known) >= 3 * len(keys))
    known |= {finding.path[0] for finding in spelling_findings(document, None)}
    return 2 * len(known) >= len(keys)

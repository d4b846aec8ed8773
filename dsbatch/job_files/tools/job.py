"""A tool's job: its settings, with those of the DeepSpeed and accelerate files that it names."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dsbatch.errors import UnreadableError
from dsbatch.job_files.findings import GPUS, Placed
from dsbatch.job_files.negatives import Negatives, negatives_of
from dsbatch.job_files.syntax.document import Document
from dsbatch.job_files.tools.base import Tool
from dsbatch.job_files.tools.linked import Links
from dsbatch.job_files.tools.options import ACCELERATE, Options, as_size, options_of
from dsbatch.job_files.tools.registry import TOOLS

if TYPE_CHECKING:
    from dsbatch.job_files.tools.tool_script import ToolScript


@dataclass(frozen=True)
class ToolJob:
    tool: Tool
    source: "Document | ToolScript"
    options: Options
    world_key: str | None
    """The key that gives the world size. None if a launcher gives it, or nothing does."""
    settings: Document | None
    """The settings file: the source itself, or the file that a script names."""
    findings: list[Placed]
    """The findings about the linked files that no change of sizes affects."""
    inputs: set[str]
    """The other files that were read."""
    accelerate_config: str = ""
    """The file that a settings file is launched with, if dsbatch's command line names it."""

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def negatives(self) -> Negatives | None:
        options = self.options
        settings = {key: options.data[key] for key in options.own_keys()}
        folders = () if isinstance(self.source, Document) else self.source.launch_folders
        return negatives_of(settings, options.program, options.environment, Path(self.name).parent, folders)

    def with_flags(self, sizes: Mapping[str, int | None]) -> "ToolJob":
        """The job with the Trainer's flags from dsbatch's command line, which override its own settings."""
        changes: dict[str, int] = {}
        for name, size in sizes.items():
            keys = self.tool.batch_keys.get(name, (name,))
            if size and keys[0] not in self.tool.size_keys:
                raise UnreadableError(
                    f"{self.name}: {self.tool.name} takes no flag for {name}. Leave it out."
                )
            changes |= {self.options.first(*keys): size} if size else {}
        return replace(self, options=self.options.changed(changes))


def tool_of(options: Options) -> Tool | None:
    return next((tool for tool in TOOLS if tool.claims(options)), None)


def job_of_document(tool: Tool, document: Document, accelerate_config: str = "") -> ToolJob:
    links = Links(tool, document.name)
    options = options_of(document)
    launcher = (
        Options({"config_file": accelerate_config}, {(): options.mark_of(())}) if accelerate_config else None
    )
    job = linked_job(tool, document, links.followed(options, launcher), document, links)
    return replace(job, accelerate_config=accelerate_config)


def linked_job(
    tool: Tool, source: "Document | ToolScript", options: Options, settings: Document | None, links: Links
) -> ToolJob:
    if why := tool.refusal(options):
        raise UnreadableError(f"{source.name} {why}")
    keys = (*tool.world_keys, f"{ACCELERATE}.num_processes") if options.gpus is None else ()
    world_key = next((key for key in keys if as_size(options.value(key))), None)
    if world_key:
        marks = {**options.marks, (GPUS,): options.mark_of(tuple(world_key.split(".")))}
        options = replace(options, gpus=options.size(world_key), marks=marks)
    return ToolJob(tool, source, options, world_key, settings, links.findings, links.inputs)

"""Follow a job to the DeepSpeed and accelerate files that it names."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from dsbatch.errors import UnreadableError
from dsbatch.job_files.deepspeed import accelerate, saved_form
from dsbatch.job_files.deepspeed.checking import check_content
from dsbatch.job_files.deepspeed.spelling import spelling_findings
from dsbatch.job_files.findings import Finding, Placed, within
from dsbatch.job_files.folders import first_file, start_folders
from dsbatch.job_files.shell.text import Mark
from dsbatch.job_files.syntax.document import Document, KeyPath, lookup
from dsbatch.job_files.syntax.hjson_syntax import parse_hjson
from dsbatch.job_files.syntax.reading import read_document
from dsbatch.job_files.tools.base import Tool
from dsbatch.job_files.tools.options import ACCELERATE, DEEPSPEED, Options, marks_of
from dsbatch.job_files.tools.shared_values import with_precision


@dataclass
class Links:
    tool: Tool
    job_name: str
    findings: list[Placed] = field(default_factory=list)
    inputs: set[str] = field(default_factory=set)
    has_config: bool = False
    launch_folders: Sequence[Path] = ()
    """Where a script has changed to when its launch runs."""

    def followed(self, options: Options, launcher: Options | None = None) -> Options:
        """`options` with the content of its files. `launcher` holds the flags of `accelerate launch`."""
        if self.tool.extends_deepspeed:
            return options
        if launcher is None and options.has("accelerate_config"):
            path = ("accelerate_config",)
            launcher = Options({"config_file": options.data[path[0]]}, {(): options.mark_of(path)})
        if launcher is not None:
            options = self._with_accelerate(options, launcher)
        own, mark = options.value(DEEPSPEED), options.mark_of((DEEPSPEED,))
        if isinstance(own, str) and own:
            return self._with_named_config(options, own, mark)
        if isinstance(own, dict) and not self.has_config:
            return self.with_config(
                options, Document("", "", own), lambda path: options.mark_of((DEEPSPEED, *path))
            )
        if not own and options.value(f"{ACCELERATE}.distributed_type") == "DEEPSPEED":
            return self._with_accelerates_config(options)
        return options

    def read(self, name: str, mark: Mark, what: str) -> Document | None:
        """The file of this name, or None with a finding that says why it could not be read."""
        if not (path := first_file(self.launch_folders or start_folders(self.job_name), name)):
            cause = f"{what} {name[:200]} was not found, so it is not checked."
            fix = "Run dsbatch in the folder that the job is launched from."
            if self.launch_folders:
                fix = f"The script changes to {self.launch_folders[0]} before the launch."
            self.findings.append((Finding("warning", (), cause, fix), mark))
            return None
        self.inputs.add(path)
        try:
            return read_document(path)
        except UnreadableError as error:
            self.findings.append((Finding("error", (), f"{what} cannot be read. {error}", ""), mark))
            return None

    def with_config(
        self,
        options: Options,
        document: Document,
        mark_of: Callable[[KeyPath], Mark],
        is_known: Callable[[KeyPath], bool] = lambda _: True,
    ) -> Options:
        """`options` with this DeepSpeed config. Values that are not known are left out."""
        config, findings = check_content(replace(document, data=with_precision(document.data, options)))
        self.has_config = True
        for each in (*findings, *spelling_findings(document, None)):
            if is_known(each.path):
                self.findings.append((within(DEEPSPEED, each), mark_of(each.path)))
        for path in document.spans:
            if not is_known(path) and not isinstance(lookup(config, *path), dict):
                config = Options(config, {}).changed({".".join(path): "auto"}).data
        return options.with_section(
            DEEPSPEED, config, {path: mark_of(path) for path in ((), *document.spans)}
        )

    def _with_named_config(self, options: Options, name: str, mark: Mark) -> Options:
        if (preset := self.tool.preset(DEEPSPEED, name)) is not None:
            return options.with_section(DEEPSPEED, preset, {})
        if name.lstrip().startswith("{"):
            try:
                return self.with_config(options, parse_hjson("The JSON", name), lambda _: mark)
            except UnreadableError as error:
                self.findings.append((Finding("error", (DEEPSPEED,), str(error), ""), mark))
        elif document := self.read(name, mark, "The DeepSpeed config"):
            marks = marks_of(document)
            forms = saved_form.form_findings(document, is_for_trainer=True, is_embedded=False)
            self.findings += ((each, marks[()]) for each in forms)
            return self.with_config(options, document, lambda path: Mark(document.name, document.line(path)))
        return options

    def _with_accelerate(self, options: Options, launcher: Options) -> Options:
        data: Mapping[str, Any] = {}
        marks: dict[KeyPath, Mark] = {(): launcher.mark_of(())}
        if isinstance(name := launcher.value("config_file"), str):
            if (preset := self.tool.preset(ACCELERATE, name)) is not None:
                data = preset
            elif document := self.read(name, launcher.mark_of(("config_file",)), "The accelerate config"):
                data, marks = document.data, marks_of(document)
                refused = accelerate.refused_key_findings(document, launcher.data.keys())
                self.findings += (
                    (within(ACCELERATE, each), Mark(document.name, document.line(each.path)))
                    for each in refused
                )
        settings = Options(dict(data), marks)
        for flag, value in launcher.data.items():
            if path := accelerate.path_of_flag(flag):
                value = "DEEPSPEED" if flag == "use_deepspeed" else value
                marks[path] = launcher.mark_of((flag,))
                settings = settings.with_values({".".join(path): value})
        return options.with_section(ACCELERATE, settings.data, marks)

    def _with_accelerates_config(self, options: Options) -> Options:
        section = (ACCELERATE, accelerate.SECTION)
        if isinstance(name := lookup(options.data, *section, accelerate.FILE_KEY), str) and name != "none":
            return self._with_named_config(options, name, options.mark_of((*section, accelerate.FILE_KEY)))
        config = accelerate.built_config(lookup(options.data, *section))
        marks: dict[KeyPath, Mark] = {(key,): options.mark_of((*section, key)) for key in config}
        return options.with_section(DEEPSPEED, config, {(): options.mark_of(section), **marks})

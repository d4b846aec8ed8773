"""A DeepSpeed config, under any script or Hugging Face's Trainer."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes, data_parallel, divisors, solve
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.config_file import ConfigFile
from dsbatch.job_files.deepspeed import accelerate
from dsbatch.job_files.deepspeed.checking import check
from dsbatch.job_files.deepspeed.norm_group import ImpliedGroup
from dsbatch.job_files.deepspeed.rules import has_unscaled_fp16, zero_stage
from dsbatch.job_files.deepspeed.trainer import TrainerFlags, auto_paths
from dsbatch.job_files.job_file import ResizeRequest
from dsbatch.job_files.layout import Layout, count, stated_parallel_sizes
from dsbatch.job_files.resizing import batch_change, resize
from dsbatch.job_files.sizes import SIZE_NAMES, learning_rate_of, stated_sizes
from dsbatch.job_files.syntax.document import Document, KeyPath, lookup
from dsbatch.job_files.syntax.editing import with_values
from dsbatch.job_files.syntax.reading import parse, read_document
from dsbatch.records.candidates import own_output_dir
from dsbatch.tune.command import Command
from dsbatch.tune.space import Axis, Point
from dsbatch.tune.targets.base import Request, Setup, Target
from dsbatch.tune.targets.trainer_ranks import config_layout, training_layout

_FLAGS = {"micro_batch": "--per_device_train_batch_size", "accumulation": "--gradient_accumulation_steps"}
_ZERO = "zero_optimization"
_BUCKETS = (5_000_000, 50_000_000, 500_000_000)
_OUTPUT_PATHS = (
    ("tensorboard", "output_path"),
    ("csv_monitor", "output_path"),
    ("flops_profiler", "output_file"),
)
_LOGGING: dict[KeyPath, Any] = {("steps_per_print",): 1, ("log_level",): "info"}
"""Without these settings, DeepSpeed logs neither its throughput nor its batch sizes."""


class DeepSpeedConfig(Target):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._document = document = read_document(request.file)
        self._config = accelerate.deepspeed_part(document).data
        self.source, self.suffix = document.to_bytes(), self.path.suffix or ".json"
        command = request.command
        has_flags = command.value(_FLAGS["micro_batch"]) is not None
        self.metric = request.metric or ("trainer" if has_flags or auto_paths(self._config) else "deepspeed")
        is_auto = any(self._config.get(key) == "auto" for key in SIZE_NAMES)
        self._is_trainer = self.metric == "trainer" or has_flags or (is_auto and self.metric != "deepspeed")
        if not request.layout.gpus:
            raise UnreadableError("The sizes depend on the number of GPUs. Give --gpus.")

        layout, of_config = self._layouts(request.layout, document, command)
        self._existing_errors = {each.path for each in check(document, of_config).errors}
        try:
            self.own = solve(**layout.resolved(self._config), **self._known_sizes(layout, of_config))
        except DsbatchError as error:
            raise DsbatchError(
                f"{request.file}: {error} `dsbatch generate --base` can fix the file."
            ) from error
        if self.metric == "trainer" and (steps := count(command.value("--max_steps"))):
            self.notes.append(
                f"tune ends each trial itself, so it takes --max_steps {steps} for the length of your real "
                "run, and keeps it in the launch line."
            )

    def _layouts(self, layout: Layout, document: Document, command: Command) -> tuple[Layout, Layout]:
        """The layout that decides the global batch, and the one that the config's sizes are valid on."""
        if not self._is_trainer:
            return layout, layout
        return training_layout(layout, document, self.request, command), config_layout(layout, document)

    def _known_sizes(self, layout: Layout, of_config: Layout) -> dict[str, int]:
        known, command = stated_sizes(self._config), self.request.command
        if not self._is_trainer:
            return known | {**self.request.sizes}
        if "global_batch" in known:
            ranks, counted = (data_parallel(**each.resolved(self._config)) for each in (layout, of_config))
            known["global_batch"] = -(-known["global_batch"] * ranks // counted)
        known |= {name: size for name, flag in _FLAGS.items() if (size := count(command.value(flag)))}
        known |= self.request.sizes
        if len(known) < 2:
            known = ({"max_micro_batch": 8} if "global_batch" in known else vars(TrainerFlags())) | known
            self.notes.append("Sizes that neither the file nor the flags give are the Trainer's defaults.")
        return known

    def axes(self, role: str) -> list[Axis]:
        config, layout = self._config, self.request.layout
        if role in ("tp", "pp") and (stated_parallel_sizes(config, role) or self.request.command.uses(role)):
            return [Axis(role, tuple(divisors(layout.gpus or 1)), layout.splits(config)[role])]
        if role == "workers" and (self._is_trainer or "dsbatch" in config):
            axis = self.axis("--dataloader_num_workers" if self._is_trainer else "dsbatch.num_workers")
            return [axis._replace(values=(0, 2, 4, 8), own=axis.own or 0)]
        if (root := accelerate.root_of(self._document)) and _ZERO not in self._document.data[root[0]]:
            # accelerate's own key for the ZeRO stage has the same name as the role.
            return [Axis(role, (0, 1, 2, 3), zero_stage(config))] * (role == "zero_stage")
        keys: dict[str, list[tuple[str, tuple[Any, ...], Any]]] = {
            "zero_stage": [("stage", (0, 1, 2, 3), 0)],
            "buckets": [(f"{kind}_bucket_size", _BUCKETS, _BUCKETS[-1]) for kind in ("reduce", "allgather")],
            "overlap": [("overlap_comm", (False, True), zero_stage(config) == 3)],
        }
        owns = [lookup(config, _ZERO, key, default=default) for key, _, default in keys.get(role, ())]
        return [
            Axis(f"{_ZERO}.{key}", values, None if own == "auto" else own)
            for (key, values, _), own in zip(keys.get(role, ()), owns, strict=True)
        ]

    def axis(self, key: str) -> Axis:
        if key.startswith("--"):
            word = self.request.command.value(key)
            return Axis(key, (), 0 if word == "0" else count(word) or word)
        own = lookup(self._config, *key.split("."), default=0 if key == f"{_ZERO}.stage" else None)
        return Axis(key, (), own if isinstance(own, int | float | str) else None)

    def without_ineffective_settings(self, point: Point) -> Point:
        stage = dict(point.settings).get(f"{_ZERO}.stage", zero_stage(self._config))
        ineffective = {0: ("overlap_comm", "_bucket_size"), 3: ("allgather_bucket_size",)}.get(stage, ())
        return replace(
            point, settings=tuple(pair for pair in point.settings if not pair[0].endswith(ineffective))
        )

    def leaves_fp16_unscaled(self, point: Point, placeholders: Mapping[str, Any]) -> bool:
        settings = dict(point.settings)
        in_file = [key for key in settings if not key.startswith("--") and key not in placeholders]
        document = self._with(self._document, {tuple(key.split(".")): settings[key] for key in in_file})
        config = accelerate.deepspeed_part(document).data
        if "zero_stage" in placeholders:
            config = config | {_ZERO: {"stage": placeholders["zero_stage"]}}
        flag = settings.get("--fp16", self.request.command.value("--fp16"))
        has_flag = flag is not None and str(flag).lower() not in ("false", "0", "no")
        return has_unscaled_fp16(config, is_asked_for=has_flag or accelerate.asks_for_fp16(document))

    def setup(self, point: Point, placeholders: Mapping[str, Any]) -> Setup:
        command, settings = self.request.command, dict(point.settings)
        layout = replace(
            self.request.layout, **{key: settings.pop(key) for key in {"tp", "pp"} & settings.keys()}
        )
        for flag in [key for key in settings if key.startswith("--")]:
            command = command.with_flag(flag, settings.pop(flag))
        values = {tuple(key.split(".")): value for key, value in settings.items() if key not in placeholders}
        document = self._with(self._document, values)
        layout, of_config = self._layouts(layout, document, command)
        parallel = layout.resolved(accelerate.deepspeed_part(document).data)
        sizes = solve(**parallel, global_batch=point.global_batch, micro_batch=point.micro_batch)
        asked = {"micro_batch": sizes.micro_batch, "accumulation": sizes.accumulation}
        file = ConfigFile(document, resolve_auto=not self._is_trainer, tolerated=self._existing_errors)
        edited = resize(file, ResizeRequest(of_config, asked)).job
        assert isinstance(edited, ConfigFile)
        for name, flag in _FLAGS.items() if self._is_trainer else ():
            if command.value(flag) is not None or not command.uses(name):
                command = command.with_flag(flag, asked[name])
        return Setup(sizes, parallel["pp"], parallel["tp"], edited.source.to_bytes(), command, placeholders)

    def as_trial(self, setup: Setup, folder: Path) -> Setup:
        values: dict[KeyPath, Any] = {
            path: str(folder / path[0]) for path in _OUTPUT_PATHS if lookup(self._config, path[0], "enabled")
        }
        if self.metric == "deepspeed":
            values |= _LOGGING
        if "dsbatch" in self._config:
            values["dsbatch", "output_dir"] = str(folder)
            values["dsbatch", "checkpoint_every"] = False
        return self._edited(super().as_trial(setup, folder), values)

    def as_best(self, setup: Setup, results: Path) -> Setup:
        if "dsbatch" not in self._config:
            return setup
        folder = own_output_dir(lookup(self._config, "dsbatch", "output_dir"), results)
        return self._edited(setup, {("dsbatch", "output_dir"): folder})

    def batch_advice(self, sizes: Sizes) -> list[str]:
        advice = batch_change(learning_rate_of(self._config), self.own.global_batch, sizes.global_batch)
        implied = self.implied_group()
        change = implied and implied.change_at(sizes.micro_batch)
        return [*advice, change] if change else advice

    def implied_group(self) -> ImpliedGroup | None:
        return ImpliedGroup.of(self._config, self.own.micro_batch)

    def _edited(self, setup: Setup, values: Mapping[KeyPath, Any]) -> Setup:
        own = self._document
        document = parse(own.name, (setup.content or b"").decode(own.encoding), own.encoding, own.syntax)
        return replace(setup, content=self._with(document, values).to_bytes())

    def _with(self, document: Document, values: Mapping[Any, Any]) -> Document:
        root = accelerate.root_of(document)
        return with_values(document, {(*root, *path): value for path, value in values.items()})

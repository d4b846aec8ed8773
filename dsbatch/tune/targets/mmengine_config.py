"""An MMEngine config, which is passed on as it is. The changes go through `--cfg-options`."""

import copy
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import Any

from dsbatch.batch import Sizes, solve
from dsbatch.errors import DsbatchError, UnreadableError, one_line
from dsbatch.job_files.layout import count
from dsbatch.job_files.negatives import Negatives, negatives_of
from dsbatch.job_files.sizes import ACCUMULATION_KEY, GLOBAL_KEY
from dsbatch.job_files.syntax.document import lookup
from dsbatch.job_files.syntax.reading import read_document, read_text
from dsbatch.tune.command import Command, as_argument
from dsbatch.tune.space import Axis, Point
from dsbatch.tune.targets.base import Request, Setup, Target

_KEYS = {"micro_batch": "train_dataloader.batch_size", "accumulation": "optim_wrapper.accumulative_counts"}
_STRATEGY_KEYS = _KEYS | {"accumulation": f"strategy.{ACCUMULATION_KEY}"}
"""Under `DeepSpeedStrategy`, whose optimizer wrapper has no `accumulative_counts`."""
_FLAG = "--cfg-options"


class MMEngineConfig(Target):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.metric, self.suffix = request.metric or "mmengine", self.path.suffix
        self.source = read_text(request.file, "Give the path of a config.")[0].encode(errors="replace")
        if not request.layout.gpus:
            raise UnreadableError("The sizes depend on the number of GPUs. Give --gpus.")
        self._parallel = request.layout.resolved({})
        self._config = self._load()
        kind = self._value("strategy.type")
        self._has_deepspeed = str(getattr(kind, "__name__", kind)).endswith("DeepSpeedStrategy")
        self._keys = _STRATEGY_KEYS if self._has_deepspeed else _KEYS
        self._deepspeed_config = self._load_deepspeed_config()
        inner = count(self._deepspeed_config.get(ACCUMULATION_KEY))
        known = {"accumulation": inner} if inner else {}
        known |= {name: size for name, key in self._keys.items() if (size := count(self._value(key)))}
        known = (
            dict(request.sizes)
            if "global_batch" in request.sizes and request.sizes.keys() & _KEYS
            else known | {**request.sizes}
        )
        if "micro_batch" not in known:
            raise UnreadableError(f"{request.file} gives no {_KEYS['micro_batch']}. Give --micro-batch.")
        self.own = solve(**self._parallel, **known)

    def axes(self, role: str) -> list[Axis]:
        return [self.axis("train_dataloader.num_workers")._replace(values=(2, 4, 8))] * (role == "workers")

    def axis(self, key: str) -> Axis:
        own = self._value(key)
        return Axis(key, (), (count(own) or own) if isinstance(own, int | float | str) else None)

    def setup(self, point: Point, placeholders: Mapping[str, Any]) -> Setup:
        sizes = solve(**self._parallel, global_batch=point.global_batch, micro_batch=point.micro_batch)
        command = self.request.command
        placed = [key for name, key in self._keys.items() if command.uses(name)]
        options = {key: size for key, size in self._size_options(sizes).items() if key not in placed}
        options |= {key: value for key, value in point.settings if key not in placeholders}
        command = _with_options(command, options) if options else command
        return Setup(sizes, self._parallel["pp"], self._parallel["tp"], None, command, placeholders)

    def as_trial(self, setup: Setup, folder: Path) -> Setup:
        setup = super().as_trial(setup, folder)
        # MMEngine drops the spaces in a value, and the folders above the current one may have some.
        work_dir = f'"{os.path.relpath(folder)}"'
        return replace(setup, command=_with_options(setup.command, {"work_dir": work_dir}))

    def negatives(self) -> Negatives | None:
        model = str(lookup(self._config and self._config.to_dict(), "model"))
        losses = " ".join(re.findall(r"\w+(?:Loss|Head)\b", model))
        return negatives_of({"loss": losses}, "", {}, Path()) or super().negatives()

    def whole_file(self, point: Point, setup: Setup) -> bytes | None:
        if self._config is None:
            return None
        config = copy.deepcopy(self._config)
        settings = {key: value for key, value in point.settings if not self.request.command.uses(key)}
        config.merge_from_dict(self._size_options(setup.sizes) | settings)
        return str(config.dump()).encode()

    def _size_options(self, sizes: Sizes) -> dict[str, int]:
        options = {key: getattr(sizes, name) for name, key in self._keys.items()}
        if count(self._deepspeed_config.get(GLOBAL_KEY)) not in (None, sizes.global_batch):
            if isinstance(path := self._value("strategy.config"), str):
                raise DsbatchError(f"{path} fixes {GLOBAL_KEY}. Remove that key, which DeepSpeed derives.")
            options[f"strategy.config.{GLOBAL_KEY}"] = sizes.global_batch
        return options

    def _value(self, key: str) -> Any:
        given = dict(
            word.partition("=")[::2] for word in _options_in(self.request.command.words) if "{" not in word
        )
        return given.get(key, lookup(self._config and self._config.to_dict(), *key.split(".")))

    def _load_deepspeed_config(self) -> dict[str, Any]:
        config = self._value("strategy.config") if self._has_deepspeed else None
        config = read_document(config).data if isinstance(config, str) else config
        return config if isinstance(config, dict) else {}

    def _load(self) -> Any:
        """Load the config with MMEngine itself, as it is Python code. None if MMEngine is not installed."""
        try:
            from mmengine.config import Config
        except ImportError as error:
            if "micro_batch" in self.request.sizes:
                return None
            raise UnreadableError(
                f"Reading {self.request.file} needs mmengine ({one_line(error)}). "
                "Install it, or give the current --micro-batch and --accumulation."
            ) from error
        try:
            return Config.fromfile(self.request.file, import_custom_modules=False)
        except Exception as error:
            raise UnreadableError(
                f"MMEngine cannot read {self.request.file} ({one_line(error)}). Fix it."
            ) from error


def _options_in(words: tuple[str, ...]) -> list[str]:
    after_flag = words[words.index(_FLAG) + 1 :] if _FLAG in words else ()
    return list(takewhile(lambda word: not word.startswith("-"), after_flag))


def _with_options(command: Command, options: Mapping[str, Any]) -> Command:
    """The command with these options after those that it has, so that they take precedence."""
    words = command.words if _FLAG in command.words else (*command.words, _FLAG)
    end = words.index(_FLAG) + 1 + len(_options_in(words))
    added = (f"{key}={as_argument(value)}" for key, value in options.items())
    return Command((*words[:end], *added, *words[end:]))

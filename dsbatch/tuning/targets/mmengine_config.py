"""An MMEngine config, which is passed on as it is. The changes go through `--cfg-options`."""

import copy
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from dsbatch.batch import solve
from dsbatch.errors import UnreadableError, one_line
from dsbatch.jobs.document import lookup
from dsbatch.jobs.layout import count
from dsbatch.jobs.reading import read_text
from dsbatch.tuning.command import Command, as_argument
from dsbatch.tuning.space import Axis, Point
from dsbatch.tuning.targets.base import Request, Setup, Target

_KEYS = {"micro_batch": "train_dataloader.batch_size", "accumulation": "optim_wrapper.accumulative_counts"}
_FLAG = "--cfg-options"


class MMEngineConfig(Target):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self.metric, self.suffix = request.metric or "mmengine", self.path.suffix
        self.source = read_text(request.file, "Give the path of a config.")[0].encode(errors="replace")
        if not request.layout.gpus:
            raise UnreadableError("The sizes depend on the number of GPUs. Give --gpus.")
        self._parallel = request.layout.resolved({})
        words = request.command.words
        start = words.index(_FLAG) + 1 if _FLAG in words else len(words)
        self._given = list(takewhile(lambda word: not word.startswith("-"), words[start:]))
        self._end = start + len(self._given)
        self._config = self._load()
        known = {name: size for name, key in _KEYS.items() if (size := count(self.axis(key).own))}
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
        given = dict(word.partition("=")[::2] for word in self._given if "{" not in word)
        own = given.get(key, lookup(self._config and self._config.to_dict(), *key.split(".")))
        return Axis(key, (), (count(own) or own) if isinstance(own, int | float | str) else None)

    def setup(self, point: Point, placeholders: Mapping[str, Any], *, is_trial: bool) -> Setup:
        sizes = solve(**self._parallel, global_batch=point.global_batch, micro_batch=point.micro_batch)
        command = self.request.command
        options = {key: getattr(sizes, name) for name, key in _KEYS.items() if not command.uses(name)}
        options |= {key: value for key, value in point.settings if key not in placeholders}
        added = [_FLAG] * (bool(options) and _FLAG not in command.words)
        added += [f"{key}={as_argument(value)}" for key, value in options.items()]
        words = (*command.words[: self._end], *added, *command.words[self._end :])
        return Setup(sizes, self._parallel["pp"], self._parallel["tp"], None, Command(words))

    def whole_file(self, point: Point, setup: Setup) -> bytes | None:
        if self._config is None:
            return None
        config = copy.deepcopy(self._config)
        settings = {key: value for key, value in point.settings if not self.request.command.uses(key)}
        config.merge_from_dict({key: getattr(setup.sizes, name) for name, key in _KEYS.items()} | settings)
        return str(config.dump()).encode()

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

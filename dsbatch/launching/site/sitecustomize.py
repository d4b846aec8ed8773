"""Python imports this at start-up in each process of `dsbatch run`, and of a Trainer's trial under `tune`.

It wraps `Trainer.train` if the process imports it. The interpreter may be another than dsbatch's own, so
nothing but the standard library is imported before a Trainer starts.
"""

from __future__ import annotations

import base64
import functools
import importlib.machinery
import importlib.util
import json
import os
import sys
import time
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

_SETTINGS = os.environ.get("PYTHON_DSBATCH_HOOK")


class _TrainerFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "transformers.trainer":
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader.exec_module = functools.partial(_execute_and_wrap, spec.loader.exec_module)
        return spec


def _execute_and_wrap(execute: Any, module: Any) -> None:
    execute(module)
    stock, settings = module.Trainer.train, json.loads(base64.urlsafe_b64decode(_SETTINGS or ""))

    @functools.wraps(stock)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_trial(self) if settings.get("is_trial") else _monitored(self, settings):
            return stock(self, *args, **kwargs)

    module.Trainer.train = train


def _monitored(trainer: Any, settings: dict[str, Any]) -> AbstractContextManager[None]:
    try:
        from dsbatch.integrations.transformers.attach import monitoring
    except ImportError as error:
        news = f"This Trainer runs without the monitor, as {sys.executable} cannot import it ({error})."
        context: AbstractContextManager[None] = nullcontext()
    else:
        context, news = monitoring(
            trainer, settings["memory_budget"], settings["output_dir"], settings["loss_kind"]
        )
    if trainer.is_local_process_zero():
        print(f"dsbatch: {news}", file=sys.stderr, flush=True)
        with suppress(OSError), Path(settings["news_file"]).open("a", errors="replace") as file:
            print(news, file=file)  # Another node does not have the folder.
    return context


def _as_trial(trainer: Any) -> AbstractContextManager[None]:
    from transformers import TrainerCallback

    class Trial(TrainerCallback):
        """Prints each step's time. A trial is cut short, so it neither evaluates nor saves checkpoints."""

        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.last = time.perf_counter()

        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            before, self.last = self.last, time.perf_counter()
            if state.is_local_process_zero:
                print(f"dsbatch: step {state.global_step} took {self.last - before:.6f} s", flush=True)
            self.on_epoch_end(args, state, control)

        def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            control.should_save = control.should_evaluate = False

    trainer.add_callback(Trial())
    return nullcontext()


def _import_the_hidden_one() -> None:
    """This module hides any other `sitecustomize`, such as the distribution's or the user's."""
    path = [each for each in sys.path if Path(each).parts[-3:] != Path(__file__).parent.parts[-3:]]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if _SETTINGS:
    sys.meta_path.insert(0, _TrainerFinder())
_import_the_hidden_one()

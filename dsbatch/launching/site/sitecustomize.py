"""Python imports this at start-up in each process of `dsbatch run`, and of a trial under `tune`.

It wraps `Trainer.train`, its `evaluation_loop` and Megatron's `train` if the process imports them, and keeps
`accelerate launch` from saving this command's environment in the user's `.deepspeed_env`. The interpreter may
be another than dsbatch's own, so nothing but the standard library is imported before training starts.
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

_VARIABLE = "PYTHON_DSBATCH_HOOK"
_SETTINGS = os.environ.get(_VARIABLE)


class _WrappingFinder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _WRAPPERS:
            return None
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader.exec_module = functools.partial(_execute_and_wrap, spec.loader.exec_module)
        return spec


def _execute_and_wrap(execute: Any, module: Any) -> None:
    execute(module)
    _WRAPPERS[module.__name__](module)


def _settings() -> Any:
    return json.loads(base64.urlsafe_b64decode(_SETTINGS or ""))


def _tell(settings: dict[str, Any], news: str) -> None:
    """`dsbatch run` repeats it when the command has ended."""
    print(f"dsbatch: {news}", file=sys.stderr, flush=True)
    with suppress(OSError), Path(settings["news_file"]).open("a", errors="replace") as file:
        print(news, file=file)  # Another node does not have the folder.


def _wrap_megatron(module: Any) -> None:
    settings = _settings()
    is_package = hasattr(module, "__path__")  # In Megatron-LM, the trainer is a module inside it.
    if not settings or settings.get("is_trial") or is_package or not hasattr(module, "train"):
        return
    tell = functools.partial(_tell, settings)

    @functools.wraps(stock := module.train)
    def train(*args: Any, **kwargs: Any) -> Any:
        try:
            from dsbatch.integrations.pretrain.attach import monitoring
        except ImportError as error:
            tell(f"Megatron runs without the monitor, as {sys.executable} cannot import it ({error}).")
            context: AbstractContextManager[None] = nullcontext()
        else:
            names = "memory_budget", "output_dir", "loss_kind", "speedups"
            context = monitoring(module, tell, **{name: settings[name] for name in names})
        with context:
            return stock(*args, **kwargs)

    module.train = train


def _wrap_trainer(module: Any) -> None:
    settings = _settings()
    if not settings:
        return
    stock = module.Trainer.train

    @functools.wraps(stock)
    def train(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_trial(self) if settings.get("is_trial") else _monitored(self, settings):
            return stock(self, *args, **kwargs)

    @functools.wraps(stock_loop := module.Trainer.evaluation_loop)
    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with nullcontext() if settings.get("is_trial") else _evaluating(self, settings):
            return stock_loop(self, *args, **kwargs)

    module.Trainer.train = train
    module.Trainer.evaluation_loop = evaluation_loop


def _evaluating(trainer: Any, settings: dict[str, Any]) -> AbstractContextManager[None]:
    try:
        from dsbatch.integrations.transformers.attach import evaluating
    except ImportError:
        return nullcontext()
    return evaluating(trainer, settings["memory_budget"])


def _monitored(trainer: Any, settings: dict[str, Any]) -> AbstractContextManager[None]:
    try:
        from dsbatch.integrations.transformers.attach import monitoring
    except ImportError as error:
        news = f"This Trainer runs without the monitor, as {sys.executable} cannot import it ({error})."
        context: AbstractContextManager[None] = nullcontext()
    else:
        context, news = monitoring(
            trainer,
            settings["memory_budget"],
            settings["output_dir"],
            settings["loss_kind"],
            settings["speedups"],
        )
    if trainer.is_local_process_zero():
        _tell(settings, news)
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


def _wrap_accelerate(module: Any) -> None:
    """On several nodes, `accelerate launch` appends its whole environment to `.deepspeed_env`.

    DeepSpeed's launcher exports that file to the nodes of this job, and of every later one. So accelerate
    gets no lines to append, and the launcher gets a temporary file in place of the user's.
    """
    stock = getattr(module, "convert_dict_to_env_variables", None)
    if not stock:
        return

    @functools.wraps(stock)
    def convert(current_env: dict[str, str]) -> Any:
        if sys._getframe(1).f_code.co_name != "deepspeed_launcher":
            return stock(current_env)
        if _VARIABLE in current_env:
            current_env[_VARIABLE] = current_env[_VARIABLE].strip()
        lines = [*_deepspeed_env_lines(current_env), *stock(current_env)]
        current_env["DS_ENV_FILE"] = _temporary_file(lines)  # accelerate starts the launcher with this dict.
        return []

    module.convert_dict_to_env_variables = convert


def _deepspeed_env_lines(environment: dict[str, str]) -> list[str]:
    """The user's lines, in the order in which DeepSpeed's launcher reads them."""
    name = environment.get("DS_ENV_FILE", ".deepspeed_env")
    lines: list[str] = []
    for path in (Path("~").expanduser() / name, Path(name)):
        if path.is_file():
            with path.open() as file:
                lines += [line.rstrip("\n") + "\n" for line in file]
    return lines


def _temporary_file(lines: list[str]) -> str:
    """A file that only this user can read, and that is deleted when this process exits."""
    import atexit
    import tempfile

    with tempfile.NamedTemporaryFile("w", prefix="dsbatch-env-", delete=False) as file:
        atexit.register(Path(file.name).unlink, missing_ok=True)
        file.writelines(lines)
    return file.name


def _import_the_hidden_one() -> None:
    """This module hides any other `sitecustomize`, such as the distribution's or the user's."""
    path = [each for each in sys.path if Path(each).parts[-3:] != Path(__file__).parent.parts[-3:]]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", path)
    if spec and spec.loader:
        sys.modules[__name__] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


_WRAPPERS = {
    "transformers.trainer": _wrap_trainer,
    "accelerate.utils.environment": _wrap_accelerate,
    "megatron.training": _wrap_megatron,
    "megatron.training.training": _wrap_megatron,
}

if _SETTINGS:
    sys.meta_path.insert(0, _WrappingFinder())
_import_the_hidden_one()

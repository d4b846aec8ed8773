"""Importing the trainer of a current megatron-core wheel, which is written for Python 3.12."""

import sys
import typing
import warnings
from importlib import import_module
from typing import Any


def import_trainer() -> None:
    if sys.version_info < (3, 12):
        _add_parts_of_python_3_12()
    import_module("megatron.training.training")
    # That would run make in the package's folder, for C++ that only Megatron's own datasets need.
    vars(import_module("megatron.core.datasets.utils"))["compile_helpers"] = lambda: None


def _add_parts_of_python_3_12() -> None:
    stock = warnings.warn

    def warn(message: Any, category: Any = None, stacklevel: int = 1, source: Any = None, **_: Any) -> None:
        stock(message, category, stacklevel + 1, source)

    vars(typing).setdefault("override", lambda method: method)
    vars(warnings)["warn"] = warn

"""Importing a current megatron-core where there is no compiler, no GPU and perhaps no Python 3.12."""

import os
import sys
import typing
import warnings


def import_trainer():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron compiles its fused functions.
    _add_parts_of_python_3_12()
    import megatron.training.training  # noqa: F401
    from megatron.core.datasets import utils

    utils.compile_helpers = lambda: None  # Only Megatron's own datasets need that C++.


def _add_parts_of_python_3_12():
    if sys.version_info >= (3, 12) or hasattr(typing, "override"):
        return
    stock = warnings.warn

    def warn(message, category=None, stacklevel=1, source=None, *, skip_file_prefixes=()):
        stock(message, category, stacklevel + 1, source)

    typing.override = lambda method: method
    warnings.warn = warn

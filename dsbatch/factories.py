"""Users' own functions, named in a job as `package.module:function`."""

import importlib
import inspect
import sys
from collections.abc import Callable
from functools import reduce
from pathlib import Path
from typing import Any

from dsbatch.errors import DsbatchError, one_line


def import_function(name: str) -> Callable[..., Any]:
    module, _, attributes = name.partition(":")
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # A script's sys.path has its own folder, not the current one.
    try:
        found: Any = reduce(getattr, attributes.split("."), importlib.import_module(module))
    except Exception as error:
        raise DsbatchError(
            f"Cannot import {name} ({one_line(error)}). "
            "The module must be installed, in the current folder, or on PYTHONPATH."
        ) from error
    if not callable(found):
        raise DsbatchError(f"{name} is a {type(found).__name__}. Name a function that returns it.")
    function: Callable[..., Any] = found
    return function


def is_function(name: str) -> bool:
    try:
        import_function(name)
    except DsbatchError:
        return False
    return True


def call_factory(name: str, **offered: Any) -> Any:
    """Call the named function, passing only those keyword arguments that its signature accepts."""
    factory = import_function(name)
    parameters = inspect.signature(factory).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    try:
        return factory(**{key: value for key, value in offered.items() if takes_any or key in parameters})
    except Exception as error:
        raise DsbatchError(f"{name} failed ({one_line(error)}). Call it directly for a traceback.") from error

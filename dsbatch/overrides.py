"""Changing the attributes of somebody else's object for a while."""

from contextlib import ExitStack
from typing import Any


def override(undo: ExitStack, owner: object, /, **values: Any) -> None:
    """Set attributes until `undo` is unwound.

    It writes to the instance's dict, because a module refuses a function in place of a submodule.
    """
    own = vars(owner)
    undo.callback(own.update, {name: own[name] for name in values.keys() & own.keys()})
    for name in values:
        undo.callback(own.pop, name, None)
    own.update(values)

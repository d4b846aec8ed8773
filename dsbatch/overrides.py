"""Changing the attributes of somebody else's object for a while."""

from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any


def override(undo: ExitStack, owner: object, /, **values: Any) -> None:
    """Set attributes until `undo` is unwound.

    It writes to the instance's dict, because a module refuses a function in place of a submodule.
    """
    attributes = vars(owner)
    earlier = {name: attributes[name] for name in values if name in attributes}
    undo.callback(_restore, attributes, values, earlier)
    attributes.update(values)


def _restore(attributes: dict[str, Any], names: Iterable[str], earlier: dict[str, Any]) -> None:
    for name in names:
        attributes.pop(name, None)
    attributes.update(earlier)

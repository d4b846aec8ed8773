"""What rules a speed-up out."""

from collections.abc import Iterable

from torch import nn

from dsbatch.monitor.oom import Unproven
from dsbatch.monitor.user_state import is_users


class CannotChunk(Unproven):
    """The job needs the logits that the chunked loss leaves out. The message is a clause."""


class CannotPack(Unproven):
    """A micro-batch cannot run without its padding. The message is a clause."""


def runs_users_code(modules: Iterable[nn.Module]) -> bool:
    """True if any has a class, a `forward` or a forward hook of the user's, which may notice a speed-up."""
    for module in modules:
        hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
        for code in (type(module), module.forward, *hooks):
            if is_users(getattr(getattr(code, "func", code), "__module__", None)):
                return True
    return False

"""Keeping what BatchNorm learns the same at any micro-batch, or else keeping the config's micro-batch."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

from torch import nn

from dsbatch.batch import default_norm_group
from dsbatch.models.batch_norm import has_batch_norm, trains_batch_norm
from dsbatch.models.norm_groups import NormGroups, install
from dsbatch.monitor.backend import Backend
from dsbatch.monitor.oom import DroppedStep, Unproven

_OTHER_INPUT = "a BatchNorm's input does not have the samples as its first axis, or it was frozen at first"
_WAY_OUT = (
    "Setting batch_norm_group to false changes the micro-batch anyway, and with it what the model learns."
)


class NormGuard:
    """Make it, and call its methods, on all ranks."""

    def __init__(
        self, backend: Backend, asked: int | bool | None, most: float, hindrance: str | None
    ) -> None:
        """
        Args:
            asked: the user's `batch_norm_group`.
            most: the cap on the micro-batch.
            hindrance: why the loader cannot give groups, as a clause.
        """
        self._backend = backend
        self.is_default = asked is None
        self.is_off = asked is False
        """True if BatchNorm is left to take its statistics from any micro-batch."""
        modules = list(backend.module.modules())
        is_trained = trains_batch_norm(backend.module)
        is_synchronised = any(isinstance(module, nn.SyncBatchNorm) for module in modules)
        present, trained, synchronised = backend.ranks.gather(
            [has_batch_norm(modules), is_trained, is_synchronised]
        )
        asked = asked if any(present) else None
        self.has_trained_norm = any(trained)
        size = default_norm_group(backend.sizes, most)
        if any(synchronised):
            hindrance = "SyncBatchNorm takes its statistics from all ranks"
        elif size == 1:
            hindrance = "a group needs two samples or more"
        self._hindrance = hindrance if self.is_default and self.has_trained_norm else None
        has_default = self.is_default and self.has_trained_norm and not hindrance
        self._groups = NormGroups(size if has_default else asked or 1)
        self._groups.micro_batches = {backend.sizes.micro_batch}
        self._forwards: dict[nn.Module, Callable[..., Any]] = {}

    @property
    def size(self) -> int:
        """The samples in a group. It is 1 if there are no groups."""
        return self._groups.size

    @property
    def saved_value(self) -> int | bool | None:
        """As `batch_norm_group`, it gives a later run the same groups."""
        return self.size if self.size > 1 else False if self.is_off else None

    @property
    def obstacle(self) -> str | None:
        """Why it is known from the start that the micro-batch must stay, and the way out."""
        return self._hindrance and self._explained(self._hindrance)

    def adopt(self, saved_value: int | bool | None) -> bool:
        """Take the groups of the run that is resumed, unless the user has chosen. True if they are others."""
        can_adopt = self.is_default and self.has_trained_norm and (saved_value is False or self.size > 1)
        if not can_adopt or saved_value in (None, self.saved_value):
            return False
        self.is_off, self._hindrance = saved_value is False, None
        self._groups.size = saved_value or 1
        return True

    def find_modules(self, undo: ExitStack) -> None:
        """Call it again after a move. A group that the user has set holds until `undo` is unwound."""
        if not self.is_off and not self._hindrance:
            self._forwards = self._groups.forwards_for(self._backend.module)
        if not self.is_default:
            install(self._forwards, undo)

    def step(self, micro_batches: Sequence[int]) -> ExitStack:
        """A context for one step. Outside it a default group leaves the model as it was, for an export."""
        self._groups.micro_batches = set(micro_batches)
        self._groups.is_missed = False
        undo = ExitStack()
        if self.is_default and not self.is_off:
            install(self._forwards, undo)
        return undo

    def confirm(self) -> None:
        """Raise `DroppedStep` on all ranks if a BatchNorm could not group its input."""
        if not self.is_off and any(self._backend.ranks.gather([self._groups.is_missed])[0]):
            raise DroppedStep(0, Unproven(self._explained(_OTHER_INPUT)))

    def _explained(self, cause: str) -> str:
        return f"BatchNorm cannot take its statistics over fixed groups: {cause}. {_WAY_OUT}"

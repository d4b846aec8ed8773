"""What a `Monitor` must know before it runs other micro-batches than the config's."""

from collections.abc import Sequence
from typing import Any

from dsbatch.data.batch_source import StepBatches
from dsbatch.monitor.backend import StepChecks, SteppingBackend
from dsbatch.monitor.batch_dependence import model_obstacle
from dsbatch.monitor.loss.weigher import PROBE_FAILS, RUNS_TWICE, LossWeigher, OtherWeights
from dsbatch.monitor.oom import Unproven
from dsbatch.monitor.shared_path import OtherPath
from dsbatch.monitor.user_state import UserState, users_modules
from dsbatch.policy import loss_kinds
from dsbatch.policy.loss_laws import Count

_BY_SAMPLES = " Each micro-batch counts by its samples, unless you give a weight_fn or a job's loss_weight."
_MOST_NEW_PATHS = 3
"""All ranks may change their path together, as when layers are unfrozen. Each change costs an attempt."""


class GradientProof:
    """Make it, and call its methods, on all ranks."""

    def __init__(
        self, backend: SteppingBackend, loss_kind: str, users_code: Sequence[Any], *, reads_loss: bool
    ) -> None:
        """`users_code` has the functions whose state must not show the attempts that are dropped."""
        self._backend, self._kind, self._users_code = backend, loss_kind, users_code
        self._weigher = LossWeigher(backend, loss_kind) if reads_loss else None
        self._user_state: UserState | None = None
        self._users_modules = users_modules(backend.module)
        self._new_paths = 0
        self._was_regrouped = False
        self._has_path = False
        """True if the ranks' path was agreed in an earlier step."""
        self.has_lost_the_loss = False
        """True if the loss's weights are not known. That bears on a job even if its sizes never change."""
        self.obstacle: str | None = None
        """Why the config's micro-batch must stay, and the way out. It is the same on all ranks."""
        if loss_kind == "as_loaded":
            self.obstacle = loss_kinds.ASKED_FOR
        elif loss_kind != "approximate":
            found = backend.ranks.first_of_any(model_obstacle(backend.module))
            self.obstacle = found and f"{found}. {loss_kinds.APPROXIMATE}"

    @property
    def notes(self) -> list[str]:
        return [RUNS_TWICE] if self._weigher and self._weigher.runs_twice else []

    @property
    def loss_counts(self) -> list[Count]:
        return self._weigher.counts if self._weigher else []

    def before_step(self, *, is_smallest: bool) -> None:
        """Walking all modules would slow a short step, so that is done only where a replay is likely.

        If the step `is_smallest`, a replay has the same micro-batches, and so the user's own modules must
        have the same state.
        """
        is_unsettled = self._weigher and not self._weigher.is_settled
        owners = [*self._users_code, *self._users_modules] if is_smallest else self._users_code
        self._user_state = UserState(self._backend.module if is_unsettled else None, *owners)
        self._has_path = self._was_regrouped

    def prepare(self, data: StepBatches, is_as_loaded: bool) -> tuple[StepBatches, StepChecks]:
        self._was_regrouped |= not is_as_loaded
        if self._weigher:
            data = self._weigher.prepare(data, is_as_loaded=is_as_loaded)
        return data, StepChecks(self._weigher, is_regrouped=not is_as_loaded)

    @property
    def has_iterator(self) -> bool:
        """True if the user's code can reach one."""
        return UserState(self._backend.module, *self._users_code).has_iterator

    def restore_user_state(self) -> None:
        if self._user_state:
            self._user_state.restore()

    def after_finding(self, unproven: Unproven) -> None:
        """Get ready for the step's next attempt, which is at the config's sizes after an obstacle."""
        self.restore_user_state()
        if isinstance(unproven, OtherWeights) or self.gives_up_a_probe():
            self.after_attempt()
        elif self._weigher and self._weigher.wants_probe:
            self._give_up_the_loss(PROBE_FAILS)
        elif isinstance(unproven, OtherPath) and self._has_path and self._new_paths < _MOST_NEW_PATHS:
            self._backend.forget_path()
            self._new_paths += 1
            self._has_path = False
        else:
            self.obstacle = self.obstacle or str(unproven)

    def gives_up_a_probe(self) -> bool:
        """After a failed attempt: true if it was a probe of other rows, and not the step itself."""
        if not self._weigher or not self._weigher.probe_whole_batches():
            return False
        self.restore_user_state()
        return True

    def after_attempt(self) -> None:
        if self._weigher and self._weigher.obstacle:
            self._give_up_the_loss(self._weigher.obstacle)

    def _give_up_the_loss(self, clause: str) -> None:
        """From here on the micro-batches count by their samples. A sum stays one, and so keeps its scale."""
        is_sum = bool(self._weigher and self._weigher.was_a_sum and not self.has_lost_the_loss)
        self._weigher = LossWeigher(self._backend, "sum") if is_sum else None
        self.has_lost_the_loss = True
        if self._kind != "approximate" and not self.obstacle:
            weights = "" if is_sum else _BY_SAMPLES
            self.obstacle = f"{clause}.{weights} {loss_kinds.way_out(self._kind)}"

"""Keeping all ranks on one path through the model, in micro-batches that dsbatch has formed.

ZeRO gathers weights and reduces gradients in the order in which a rank reaches them. If the ranks' orders
differ, they hang, or add one parameter's gradient to another's. So each rank reports an event before ZeRO
acts on it, and stops at the first that is not the next on the agreed path. The ranks agree through the
rendezvous store, where the first to reach a position defines it, so none waits for another.
"""

from collections import defaultdict

from dsbatch.device.collectives import RankGroup, rendezvous_store
from dsbatch.monitor.oom import Unproven
from dsbatch.policy.loss_kinds import SAME_PATH

OTHER_PATH = (
    "other micro-batches run different modules from one to the next, and ZeRO needs the same on all ranks"
)
_END = "the end"


class OtherPath(Unproven):
    pass


class SharedPath:
    """Make it, and call `forget`, on all ranks."""

    def __init__(self, ranks: RankGroup) -> None:
        self._prefix = ranks.new_key()
        self._generation = self._position = 0
        self._name = ""
        self.branch = ""
        """Each value has a path of its own. Change it on all ranks, between micro-batches."""
        self._paths: dict[str, list[str]] = defaultdict(list)

    def forget(self) -> None:
        """Let the next micro-batch define another path."""
        self._generation += 1
        self._paths.clear()

    def select(self, name: str) -> None:
        """Follow the path of that name, for a setting that changes the order of the events."""
        self._name = name

    def begin(self) -> None:
        self._position = 0

    def reach(self, event: str) -> None:
        name = f"{self._name}/{self.branch}"
        events = self._paths[name]
        if self._position == len(events):
            key = f"{self._prefix}/{self._generation}/{name}/{self._position}"
            events.append(rendezvous_store().compare_set(key, "", event).decode())
        if event != events[self._position]:
            raise OtherPath(f"{OTHER_PATH}. {SAME_PATH}")
        self._position += 1

    def end(self) -> None:
        """End a micro-batch. The next must take the same path."""
        self.reach(_END)
        self.begin()

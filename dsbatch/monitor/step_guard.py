"""Dropping a step on all ranks when one fails, while the others may be inside a collective.

    the rank that failed                  every other rank
    sets an alarm in the store  ------->  a thread sees it, forbids further collectives,
                                          and publishes the log of those already issued
    issues those with zeros     ------->  wakes up, is stopped at its next collective, and catches up too
    votes                       <------>  votes

All ranks have then issued the same collectives, so their process groups are as good as new.
"""

import pickle
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

import torch

from dsbatch.device.collectives import RankGroup, rendezvous_store
from dsbatch.errors import DsbatchError, is_out_of_memory, one_line
from dsbatch.monitor.collective_log import Collective, CollectiveLog, Stopped
from dsbatch.monitor.oom import DroppedStep, Unproven, vote

_POLL_SECONDS = 0.1
_STORE_REQUESTS_PER_SECOND = 1000
"""Of all ranks together. The ranks of a large job poll less often."""


@dataclass
class _Attempt:
    wait: Callable[..., None]
    log: CollectiveLog = field(default_factory=CollectiveLog)
    recording: ExitStack = field(default_factory=ExitStack)
    has_voted: bool = False
    dropped: tuple[int, Unproven | None] | None = None


class StepGuard:
    """Make it, and call `run`, on all ranks."""

    _attempt: _Attempt

    def __init__(self, ranks: RankGroup) -> None:
        self._ranks = ranks
        self._prefix = ranks.new_key()
        self._votes = 0
        self._pause_seconds = max(_POLL_SECONDS, ranks.size / _STORE_REQUESTS_PER_SECOND)
        self._lock = threading.Lock()
        self._log: CollectiveLog | None = None
        """That of the running step, until it has been published."""
        self._watcher: threading.Thread | None = None
        self._used_at = 0.0

    def run(self, passes: Callable[[], None], drop: Callable[[], None], wait: Callable[..., None]) -> None:
        """Run a step's forward and backward `passes`.

        It raises `DroppedStep` on all ranks if the passes of any run out of memory or raise `Unproven`.

        Args:
            drop: frees the step's gradients, and runs no collective.
            wait: `wait(function, *arguments)` calls a function in which this rank waits for the others.
        """
        attempt = self._attempt = _Attempt(wait)
        log = attempt.log
        try:
            with attempt.recording:
                if self._ranks.size > 1:
                    self._watch_over(log)
                    attempt.recording.enter_context(log.recording())
                had_oom, unproven = _outcome(passes, attempt)
            if attempt.dropped:
                raise DroppedStep(*attempt.dropped)
            if not attempt.has_voted:
                has_failed = had_oom or unproven is not None
                if has_failed and self._ranks.size > 1:
                    rendezvous_store().set(self._key("alarm"), "1")
                if (has_failed or log.is_stopped) and self._ranks.size > 1:
                    self._catch_up(log, drop)
                wait(vote, self._ranks, had_oom, unproven)
        except DroppedStep:
            self._synchronize()
            self._ranks.barrier()  # Under gloo it also waits for the collectives that are still running.
            self._votes += 1
            raise
        except BaseException as error:
            if self._ranks.size > 1:
                with suppress(Exception):  # The store's host may be the rank that has ended.
                    rendezvous_store().set(
                        self._key("error"), f"rank {self._ranks.rank} failed ({one_line(error)})"
                    )
            self._votes += 1
            raise
        finally:
            with self._lock:
                self._log, self._used_at = None, time.monotonic()
        self._votes += 1

    def commit(self) -> None:
        """Vote now, from inside `passes` that go on to the update. It returns only if no rank has failed."""
        attempt = self._attempt
        if attempt.log.is_stopped:
            raise Stopped
        attempt.recording.close()
        attempt.has_voted = True
        try:
            attempt.wait(vote, self._ranks, False)
        except DroppedStep as dropped:
            attempt.dropped = dropped.rank, dropped.unproven  # The exception would hold the passes' tensors.
            raise Stopped from None

    def _watch_over(self, log: CollectiveLog) -> None:
        with self._lock:
            self._log = log
            if not self._watcher:
                self._watcher = threading.Thread(target=self._watch, name="dsbatch OOM watcher", daemon=True)
                self._watcher.start()

    def _watch(self) -> None:
        """It ends when no step has run for a while, so that an unused monitor leaves no thread behind."""
        # A client serves one request at a time, and NCCL's start-up may wait in the main thread's.
        store = getattr(rendezvous_store(), "clone", rendezvous_store)()
        while True:
            time.sleep(self._pause_seconds)
            with self._lock:
                log, alarm = self._log, self._key("alarm")
                if not log and time.monotonic() - self._used_at > 100 * _POLL_SECONDS:
                    self._watcher = None
                    return
            if log and store.check([alarm]):
                self._publish(log, store)

    def _publish(self, log: CollectiveLog, store: Any) -> None:
        """Ranks that have come equally far share a key, so that nobody has to read thousands of logs."""
        with self._lock:
            if self._log is not log or log.is_stopped:
                return
            entries = log.stop()
            name = f"{len(entries)}-{zlib.crc32(' '.join(each.group for each in entries).encode())}"
            store.set(self._key(name), pickle.dumps(entries))
            store.append(self._key("logs"), f"{name} ")
            store.add(self._key("published"), 1)

    def _catch_up(self, log: CollectiveLog, drop: Callable[[], None]) -> None:
        store = rendezvous_store()

        def have_all_published() -> bool:
            if store.check([self._key("error")]):
                cause = store.get(self._key("error")).decode()
                raise DsbatchError(f"The step cannot be replayed, as {cause}.")
            return bool(store.add(self._key("published"), 0) == self._ranks.size)

        self._publish(log, store)
        self._ranks.wait_until(have_all_published, self._ranks.timeout)
        names = sorted(set(store.get(self._key("logs")).decode().split()))
        logs: list[list[Collective]] = [pickle.loads(store.get(self._key(name))) for name in names]
        # This waits only for ranks that have issued fewer collectives, and so are not waiting for this one.
        self._synchronize()
        drop()
        log.catch_up(logs, self._ranks.device)

    def _key(self, name: str) -> str:
        return f"{self._prefix}/{self._votes}/{name}"

    def _synchronize(self) -> None:
        if self._ranks.device.type == "cuda":
            torch.cuda.synchronize(self._ranks.device)


def _outcome(passes: Callable[[], None], attempt: _Attempt) -> tuple[bool, Unproven | None]:
    """Whether this rank ran out of memory, and its finding. The exception's frames are freed on return."""
    try:
        passes()
    except Stopped:
        pass
    except Unproven as unproven:
        # Once the log is stopped, the other ranks' zeros can cause any finding, and any error.
        return False, None if attempt.log.is_stopped else type(unproven)(*unproven.args)
    except Exception as error:
        if is_out_of_memory(error) and not attempt.has_voted:
            return True, None
        if attempt.has_voted or not attempt.log.is_stopped:
            raise
    return False, None

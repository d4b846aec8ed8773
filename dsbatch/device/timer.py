"""Timing work on the device: by waiting for it, or for the parts of a step without making the host wait."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch
from torch import cuda

from dsbatch.records.step_breakdown import Timing

_END = object()


def now() -> float:
    """The time after waiting for the GPU, if this process uses one."""
    if cuda.is_initialized():
        cuda.synchronize()
    return time.perf_counter()


def seconds_of(work: Callable[[], object]) -> float:
    start = now()
    work()
    return now() - start


class StepTimer:
    """Times the parts of a step. If parts are nested, the time counts for the innermost one.

    On CUDA the marks are events in the training stream. Outside `start` and `stop` the timer costs nothing,
    so that most steps can go untimed.
    """

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = torch.device(device).type == "cuda"
        self.is_running = False
        self.stream: Any = None
        self._marks: list[tuple[str, Any]] = []

    @property
    def part(self) -> str:
        return self._marks[-1][0]

    def start(self, part: str) -> None:
        self.is_running, self._marks = True, []
        self.stream = cuda.current_stream() if self.is_cuda else None
        self._switch(part)

    def timed(self, part: str, work: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(part, work, *args, **kwargs)

    def run(self, part: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self.is_running or (outer := self.part) == part:
            return work(*args, **kwargs)
        self._switch(part)
        try:
            return work(*args, **kwargs)
        finally:
            self._switch(outer)

    def go_on_in(self, part: str) -> None:
        """The rest of the step counts for this part."""
        if self.is_running:
            self._switch(part)

    def each(self, part: str, items: Iterator[Any]) -> Iterator[Any]:
        while (item := self.run(part, next, items, _END)) is not _END:
            yield item

    def stop(self) -> None:
        if self.is_running:
            self._switch("idle")
        self.is_running = False

    def read(self) -> Timing:
        """Call it after `stop`. If the host has synchronised with the device since, this does not wait."""
        if self.is_cuda and not self._marks[-1][1].query():
            self._marks[-1][1].synchronize()
        spans = defaultdict(list)
        for (part, start), (_, end) in pairwise(self._marks):
            spans[part].append(start.elapsed_time(end) / 1000 if self.is_cuda else end - start)
        sums = (sum(spans[part]) for part in ("data", "compute", "optimizer", "collectives"))
        return Timing(*sums, *(min(spans[side], default=0) for side in ("previous", "next")))

    def _switch(self, part: str) -> None:
        if self.is_cuda:
            self._marks.append((part, self.stream.record_event(cuda.Event(enable_timing=True))))
        else:
            self._marks.append((part, time.perf_counter()))

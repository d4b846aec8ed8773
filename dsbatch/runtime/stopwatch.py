"""Timing the parts of a step without making the host wait for the device."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any

import torch

from dsbatch.split import Timing

_END = object()


class Stopwatch:
    """Time counts for the innermost part. On CUDA the marks are events in the training's stream."""

    def __init__(self, device: torch.device) -> None:
        self._is_cuda = torch.device(device).type == "cuda"
        self.start("compute")

    def start(self, part: str) -> None:
        self._stream = torch.cuda.current_stream() if self._is_cuda else None
        self._marks: list[tuple[str, Any]] = []
        self._switch(part)

    def timed(self, part: str, work: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: self.run(part, work, *args, **kwargs)

    def run(self, part: str, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = self._marks[-1][0]
        self._switch(part)
        try:
            return work(*args, **kwargs)
        finally:
            self._switch(outer)

    def each(self, part: str, items: Iterator[Any]) -> Iterator[Any]:
        while (item := self.run(part, next, items, _END)) is not _END:
            yield item

    def stop(self) -> Timing:
        self._switch("idle")
        if self._is_cuda:
            self._marks[-1][1].synchronize()
        spans = defaultdict(list)
        for (part, start), (_, end) in pairwise(self._marks):
            spans[part].append(start.elapsed_time(end) / 1000 if self._is_cuda else end - start)
        sums = (sum(spans[part]) for part in ("data", "compute", "optimizer", "collectives"))
        return Timing(*sums, *(min(spans[side], default=0) for side in ("previous", "next")))

    def _switch(self, part: str) -> None:
        if self._stream:
            self._marks.append((part, self._stream.record_event(torch.cuda.Event(enable_timing=True))))
        else:
            self._marks.append((part, time.perf_counter()))

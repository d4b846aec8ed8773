"""Streams and events. Operators finish at once, so these only keep the time.

A test can queue work of a given length with `Stream.run`, to see who waits for whom.
"""

import torch

from tests.emulated_gpu import runtime
from tests.emulated_gpu.residence import is_on_gpu, place_named


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False, external=False):
        self._is_timed = enable_timing
        self.moment = None

    def record(self, stream=None):
        self.moment = max((stream or current_stream()).busy_until, runtime.current.now())

    def wait(self, stream=None):
        stream = stream or current_stream()
        stream.busy_until = max(stream.busy_until, self.moment or 0.0)

    def query(self):
        is_done = (self.moment or 0.0) <= runtime.current.now()
        if is_done:
            runtime.current.finish_copies()
        return is_done

    def synchronize(self):
        runtime.current.wait_until(self.moment or 0.0)

    def elapsed_time(self, end_event):
        if not (self._is_timed and end_event._is_timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self.moment is None or end_event.moment is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end_event.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end_event.moment - self.moment)


class Stream:
    def __init__(self, device=None, priority=0):
        self.device = torch.device("cuda", place_named("cuda" if device is None else device))
        self.device_index = self.device.index
        self.busy_until = 0.0
        self.is_default = False
        runtime.current.streams.append(self)

    def run(self, seconds):
        self.busy_until = max(self.busy_until, runtime.current.now()) + seconds

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)

    def wait_stream(self, stream):
        self.wait_event(stream.record_event())

    def query(self):
        return self.record_event().query()

    def synchronize(self):
        runtime.current.wait_until(self.busy_until)

    def is_capturing(self):
        return runtime.current.capture is not None


def default_stream(device=None):
    index = place_named("cuda" if device is None else device)
    for stream in runtime.current.streams:
        if stream.is_default and stream.device_index == index:
            return stream
    stream = Stream(index)
    stream.is_default = True
    return stream


def current_stream(device=None):
    default = default_stream(device)
    chosen = runtime.current.thread.stream
    return chosen if chosen and chosen.device == default.device else default


def set_stream(stream):
    if stream is not None:
        runtime.current.thread.stream = stream


def record_stream(tensor, stream):
    if not is_on_gpu(tensor) or not isinstance(stream, Stream):
        raise NotImplementedError("record_stream takes a CUDA tensor and a CUDA stream")

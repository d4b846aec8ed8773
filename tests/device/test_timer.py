"""The timer on a model of CUDA's streams, in which each stream and the host have a clock of their own."""

from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

from dsbatch.device import timer
from dsbatch.integrations.deepspeed import timing


@pytest.fixture
def cuda(monkeypatch):
    class Event:
        def __init__(self, enable_timing=False):
            self.time = 0

        def query(self):
            return self.time <= model.host

        def synchronize(self):
            model.host = max(model.host, self.time)

        def elapsed_time(self, end):
            return 1000 * (end.time - self.time)

    class Stream:
        def __init__(self):
            self.time = 0
            streams.append(self)

        def run(self, seconds):
            self.time = max(self.time, model.host) + seconds

        def record_event(self, event=None):
            event = event or Event()
            event.time = max(self.time, model.host)
            return event

        def wait_event(self, event):
            self.time = max(self.time, event.time)

        def wait_stream(self, other):
            self.wait_event(other.record_event())

        def synchronize(self):
            model.host = max(model.host, self.time)

    @contextmanager
    def on(stream):
        current.append(stream)
        yield
        current.pop()

    def synchronize():
        model.host = max(model.host, *(stream.time for stream in streams))

    streams = []
    current = [Stream()]
    model = SimpleNamespace(host=0, Event=Event, Stream=Stream, stream=on, synchronize=synchronize)
    model.current_stream = lambda: current[-1]
    monkeypatch.setattr(timer, "cuda", model)
    monkeypatch.setattr(timing, "cuda", model)
    return model


WAITS = {
    "wait_stream": lambda cuda, side: cuda.current_stream().wait_stream(side),
    "stream": lambda cuda, side: side.synchronize(),
    "event": lambda cuda, side: side.record_event().synchronize(),
    "device": lambda cuda, side: cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("collective", "exposed"), [(5, 3), (1, 0)])
def test_what_a_side_streams_collective_delays_the_step_by_is_communication(cuda, wait, collective, exposed):
    step_timer, training, side = timer.StepTimer(torch.device("cuda")), cuda.current_stream(), cuda.Stream()
    usual = vars(cuda.Stream).copy()
    step_timer.start("compute")
    with timing.SideStreamWaits(step_timer) as waits:
        with cuda.stream(side):
            timing._collective(step_timer, waits, lambda _: side.run(collective))(torch.ones(100))
        training.run(2)
        WAITS[wait](cuda, side)
        training.run(4)
    step_timer.stop()
    found = step_timer.read()
    assert (found.compute, found.collectives) == (6, exposed)
    assert vars(cuda.Stream) == usual

"""The timer on emulated streams, each of which has a clock of its own."""

import pytest
import torch
from torch import cuda

from dsbatch.device import timer
from dsbatch.device.host_copies import HostCopies
from dsbatch.integrations.deepspeed import timing

WAITS = {
    "wait_stream": lambda side: cuda.current_stream().wait_stream(side),
    "stream": lambda side: side.synchronize(),
    "event": lambda side: side.record_event().synchronize(),
    "device": lambda side: cuda.synchronize(),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize(("collective", "exposed"), [(5, 3), (1, 0)])
def test_what_a_side_streams_collective_delays_the_step_by_is_communication(gpu, wait, collective, exposed):
    gpu.host_clock = lambda: 0
    step_timer, training, side = timer.StepTimer(torch.device("cuda")), cuda.current_stream(), cuda.Stream()
    usual = vars(cuda.Stream).copy()
    step_timer.start("compute")
    with timing.SideStreamWaits(step_timer) as waits:
        with cuda.stream(side):
            timing._collective(step_timer, waits, lambda _: side.run(collective))(torch.ones(100))
        training.run(2)
        WAITS[wait](side)
        training.run(4)
    step_timer.stop()
    found = step_timer.read()
    assert (found.compute, found.collectives) == (6, exposed)
    assert vars(cuda.Stream) == usual


def test_a_copy_to_the_host_costs_one_wait_and_not_for_later_work(gpu):
    gpu.host_clock = lambda: 0
    copies = HostCopies(torch.device("cuda", 0))
    cuda.current_stream().run(1)
    values = [copies.of(torch.full((2,), number, device="cuda")) for number in (3.0, 4.0)]
    cuda.current_stream().run(5)
    assert gpu.synchronizations == 0
    copies.wait()
    assert [value.tolist() for value in values] == [[3, 3], [4, 4]]
    assert (gpu.synchronizations, gpu.now()) == (1, 1)

import numpy as np
import pytest

from dsbatch.monitor import breakdown as breakdowns
from dsbatch.monitor.breakdown import BreakdownSampler
from dsbatch.records.step_breakdown import PipelinePosition, Timing, mean_breakdown
from dsbatch.reports.diagnosis import gpu_line


def breakdown_of(timings, positions, *rest):
    return breakdowns.as_record(breakdowns.breakdown_of(np.array(timings).T, np.array(positions).T, *rest))


def test_the_wait_for_a_slower_copy_is_not_communication():
    quick, slow = Timing(compute=1, collectives=2.5), Timing(data=1, compute=2, collectives=0.5)
    breakdown = breakdown_of([quick, slow], [PipelinePosition(), PipelinePosition()], 3.5, 4)
    assert (breakdown["communication"], breakdown["idle"]) == ([0.5, 0.5], [2, 0])


def test_a_link_costs_both_stages_its_quickest_transfer_each_way():
    first, last = (
        Timing(compute=3, quickest_to_next=0.01),
        Timing(compute=1, optimizer=0.5, quickest_to_previous=0.4),
    )
    breakdown = breakdown_of([first, last], [PipelinePosition(0, 1), PipelinePosition(1)], 4, 5)
    assert breakdown["communication"] == [0.1, 0.1] and breakdown["idle"] == pytest.approx([0.9, 2.4])


def test_a_mean_leaves_out_steps_on_other_ranks_and_damaged_ones():
    def of(ranks, seconds):
        return breakdown_of([Timing(compute=seconds)] * ranks, [PipelinePosition()] * ranks, seconds, 1)

    assert mean_breakdown([of(1, 9), of(2, 1), None, of(2, 3), {"data": [1]}])["compute"] == [2, 2]
    assert mean_breakdown([None]) is None


def test_a_link_below_its_best_is_shown_beside_it():
    link = {"pcie_generation": 3, "pcie_width": 4, "most_pcie_generation": 4, "most_pcie_width": 16}
    assert (
        str(gpu_line({"rank": 1, "utilisation": 0.4, **link}))
        == "Rank 1's GPU: 40% busy, PCIe 3 x4 of 4 x16."
    )


@pytest.mark.parametrize(("seconds", "fraction"), [(0.01, 1 / 16), (2, 1 / 4), (9, 1)])
def test_short_steps_are_timed_now_and_then_and_the_others_estimated(seconds, fraction):
    sampler, timed = BreakdownSampler(period_seconds=8), []
    for step in range(1600):
        if sampler.is_due():
            timed.append(step)
            sampler.keep(np.array([[0.75], [0.25]]) * seconds, seconds)
    assert timed[:3] == [0, 1, 2] and len(timed) == pytest.approx(1600 * fraction, abs=5)
    assert {step % 4 for step in timed[3:]} == {0, 1, 2, 3}  # As four loader workers deliver in turn.
    assert sampler.estimate(4).ravel() == pytest.approx([3, 1])
    sampler.restart()
    assert sampler.is_due()

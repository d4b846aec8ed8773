"""`tune`'s peak on a machine with emulated GPUs."""

import os
import subprocess
import sys

import pytest

from dsbatch.records.candidates import Candidate
from dsbatch.tune.peaks import Peaks
from dsbatch.units import GIB

LOGGED = [50 * GIB]


@pytest.fixture
def peak(machine):
    """The peak of two ranks, given the GPUs before they start and a function for the GPUs as they run."""
    command = [sys.executable, "-c", "print(flush=True); input()"]
    ranks = [subprocess.Popen(command, env={"RANK": rank}, stdin=-1, stdout=-1) for rank in "01"]

    def hold(gpus):
        """Each GPU has its GiB by process id. None stands for memory that no process explains."""
        return [machine.hold(n, gib * GIB, pid) for n, held in enumerate(gpus) for pid, gib in held.items()]

    def measure(before, during):
        earlier = hold(before)
        peaks = Peaks({}, world_size=2)
        for holding in earlier:
            holding.set(0)
        hold(during(*(rank.pid for rank in ranks)))
        peaks.sample(os.getpid())
        return peaks.by_rank(LOGGED)

    for rank in ranks:
        rank.stdout.readline()
    yield measure
    for rank in ranks:
        rank.communicate(b"\n")


def test_each_rank_gets_what_nvml_says_and_not_what_rank_0_logged(peak):
    assert peak([{}, {}], lambda a, b: [{b: 78}, {a: 60}]) == [60 * GIB, 78 * GIB]


def test_where_a_container_hides_the_ids_new_processes_on_each_gpu_count(peak):
    before = [{4_000_001: 2}, {}, {}]
    during = [{4_000_001: 5, 4_000_002: 70}, {4_000_003: 78}, {}]
    assert peak(before, lambda *_: during) == [70 * GIB, 78 * GIB]


def test_where_nvml_lists_no_process_the_growth_of_each_gpu_counts(peak):
    assert peak([{None: 1}, {}], lambda *_: [{None: 71}, {}]) == [70 * GIB]


@pytest.mark.parametrize(
    "during",
    [[{}] * 3, [{None: 70}] * 3, [{None: 1}, {}, {}]],
    ids=["none", "many", "little"],
)
def test_what_cannot_be_the_ranks_gives_null_and_never_the_resident_size(peak, during):
    assert peak([{}] * 3, lambda *_: during) is None


def test_a_logged_peak_over_the_budget_still_rules_a_trial_out():
    assert not Candidate(1, 1, 1, score=1, logged_peak_bytes=LOGGED, budget_bytes=[40 * GIB]).fits

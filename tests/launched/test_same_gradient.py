"""Under `attach_trainer` an awkward job learns what it learns unmodified, and is regrouped if it can be.

For a wider search, set DSBATCH_TEST_JOBS and DSBATCH_TEST_SEED.
"""

import pytest
import torch

from tests.launched.awkward_jobs import JOBS, LOSSES, STEPS
from tests.launched.harness import DEVICE, Cases, steps_of
from tests.launched.reference import largest_difference

EACH_JOB = pytest.mark.parametrize("number", range(len(JOBS)), ids=lambda number: repr(JOBS[number]))
TOLERANCE = 1e-5 if DEVICE == "cpu" else 1e-4
BF16_TOLERANCE = 0.03
"""Of the whole update."""
NEVER_PROVEN = "focal", "by hand", "negatives from 0", "centred from 0", "KL from 0", "detached mean"
PROVEN_UNTIL_THE_ONSET = [name for name in LOSSES if name.startswith("late")]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("same_gradient", tmp_path_factory.mktemp("same_gradient"))


def flat(weights):
    return torch.cat([each.float().flatten() for each in weights.values()])


def steps_that_can_be_proven(job):
    """The first step runs as loaded, to show the loss."""
    is_declared = job.loss_kind != "auto" and job.loss != "detached mean"
    if job.loss_kind == "as_loaded" or job.model == "NEFTune" or job.code == "decaying":
        return []
    if job.loss in NEVER_PROVEN and not is_declared:
        return []
    has_branches = job.model in ("tower", "adapters") and job.stage > 0
    is_cut_off = job.loss in PROVEN_UNTIL_THE_ONSET or has_branches or job.model in ("longrope", "tasks")
    return list(range(1, job.onset if is_cut_off or job.collator == "packing" else STEPS))


@EACH_JOB
def test_it_learns_what_the_unmodified_job_learns(ran, number):
    plain, monitored = ran[number]
    if JOBS[number].bf16:
        update = flat(plain["weights"]) - flat(plain["start"])
        assert (flat(monitored["weights"]) - flat(plain["weights"])).norm() < BF16_TOLERANCE * update.norm()
    else:
        assert largest_difference(monitored["weights"], plain["weights"]) < TOLERANCE
        losses, expected = ([each["loss"] for each in run["logs"]] for run in (monitored, plain))
        assert losses == pytest.approx(expected, abs=10 * TOLERANCE)


@EACH_JOB
def test_what_can_be_proven_is_regrouped_and_the_rest_has_a_reason(ran, number):
    steps, notes = steps_of(ran.folder_of(number) / "dsbatch"), ran[number][1]["summary"]["notes"]
    assert all(steps[each]["token_budget"] for each in steps_that_can_be_proven(JOBS[number])), notes
    for step in steps[1:]:
        assert bool(step["token_budget"]) != bool(step["as_loaded"])
        assert not step["as_loaded"] or (step["as_loaded"] in notes and "loss_kind" in step["as_loaded"])


@EACH_JOB
def test_the_users_counter_shows_no_check_and_no_dropped_step(ran, number):
    plain, monitored = ran[number]
    if JOBS[number].collator == "dropping":  # A rank with fewer samples may run one again, at weight 0.
        assert 0 <= monitored["tokens"] - plain["tokens"] < 0.1 * plain["tokens"]
    else:
        assert monitored["tokens"] == plain["tokens"]


def test_regrouping_has_changed_the_sizes(ran):
    steps = [step for number in range(len(JOBS)) for step in steps_of(ran.folder_of(number) / "dsbatch")]
    sizes = [step["micro_batch"] for step in steps if step["token_budget"]]
    assert sum(size != 4 for size in sizes) > len(sizes) / 3

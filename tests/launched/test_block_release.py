"""Where steps are not regrouped, as few checkpointed layers are recomputed as the budget allows."""

import pytest

from tests.launched import toys
from tests.launched.harness import Cases, steps_of
from tests.launched.reference import largest_difference
from tests.launched.test_default_jobs import assert_plain


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("block_release", tmp_path_factory.mktemp("block release"), kind="emulated")


@pytest.mark.parametrize("name", ["following", "pipeline", "neighbour"])
def test_the_job_learns_what_plain_pytorch_does_within_its_budget(ran, name):
    assert_plain(ran.folder_of(name), toys.wide, toys.of_2048, global_batch=8)
    for step in steps_of(ran.folder_of(name)):
        assert max(step["peak_bytes"]) <= max(step["budget_bytes"])


@pytest.mark.parametrize("name", ["following", "pipeline"])
def test_with_room_no_layer_is_recomputed_and_the_gain_is_measured(ran, name):
    step = steps_of(ran.folder_of(name))[11]
    assert step["checkpointed_layers"] == 0
    assert step["speedups"] == {"checkpointing": pytest.approx(2, rel=0.02)}


def test_the_recomputed_layers_follow_the_budget(ran):
    steps = steps_of(ran.folder_of("following"))
    assert steps[12]["speedups"] is None
    # Of the seven layers, the small last one and two of the four large ones keep their activations.
    assert (steps[29]["checkpointed_layers"], steps[29]["micro_batch"]) == (4, 4)
    assert steps[31]["checkpointed_layers"] == 0


def test_after_an_oom_the_step_is_replayed_with_every_layer_recomputed(ran):
    before, replayed = steps_of(ran.folder_of("neighbour"))[7:9]
    assert before["checkpointed_layers"] == 0
    assert replayed["replays"] and replayed["speedups"] is None
    assert replayed["micro_batch"] == 4


def test_a_resize_comes_before_the_layers(ran):
    steps = steps_of(ran.folder_of("resized"))
    assert [step["micro_batch"] for step in steps[1:]] == [1] * 9 + [4] * 6
    assert steps[9]["checkpointed_layers"] == 0 < steps[-1]["checkpointed_layers"]


def test_a_transformers_models_layers_are_measured_before_they_are_released(ran):
    steps = ran["wide", False]
    assert 0 < steps[-1]["checkpointed_layers"] < 10
    assert not any(step["replays"] for step in steps)


def test_a_loss_that_takes_from_an_iterator_is_not_put_at_risk_of_a_replay(ran):
    assert not any(step["speedups"] for step in ran["wide", True])


def test_an_empty_list_of_speedups_in_the_job_keeps_its_checkpointing(ran):
    assert not any(step["speedups"] for step in steps_of(ran.folder_of("none")))


@pytest.mark.parametrize(("case", "layers"), [(2, 0), (3, 0), ("reads weights", None)])
def test_a_transformers_model_under_attach_needs_no_length_fn_for_it(ran, case, layers):
    ours, plain = ran["attach", case]
    assert largest_difference(ours["weights"], plain["weights"]) < 1e-5
    assert ours["steps"][-1]["checkpointed_layers"] == layers

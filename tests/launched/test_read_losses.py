"""`attach` with no `weight_fn`, through resizes and regrouping, against plain PyTorch."""

import pytest
import torch
from torch import nn

from tests.launched.harness import GPUS, Cases
from tests.launched.loss_cases import CASES, GLOBAL_BATCH, LEARNING_RATE, MICRO_BATCH, OWN_MEANS, STEPS, pad
from tests.launched.reference import largest_difference


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("read_losses", tmp_path_factory.mktemp("losses"), kind=GPUS)


def train_plainly(case, size):
    """The weights and the losses, if each step is the mean over batches of that size."""
    model, data, losses = nn.Sequential(*case.layers()), case.data(), []
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE)
    for first in range(0, STEPS * GLOBAL_BATCH, GLOBAL_BATCH):
        batches = [pad(data[start : start + size]) for start in range(first, first + GLOBAL_BATCH, size)]
        loss = torch.stack([case.loss(model(inputs), targets) for inputs, targets in batches]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses


@pytest.mark.parametrize("name", CASES)
def test_the_update_is_that_of_the_whole_batch_or_else_of_the_configs_sizes(ran, name):
    weights, losses = train_plainly(CASES[name], MICRO_BATCH if name in OWN_MEANS else GLOBAL_BATCH)
    assert largest_difference(ran[name]["weights"], weights) < 1e-5
    # Where one mean of two has no target in a micro-batch, the other's value there is missing from the log.
    tolerance = 0.05 if name == "two means" else 1e-5
    assert [step["loss"] for step in ran[name]["steps"]] == pytest.approx(losses, rel=tolerance)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if not case.stays])
def test_the_sizes_change(ran, name):
    steps = ran[name]["steps"]
    if "length_fn" in CASES[name].options:
        assert all(step["token_budget"] for step in steps)
    else:
        resizes = CASES[name].resizes
        asked = [resizes[max(each for each in resizes if each <= number)] for number in range(STEPS)]
        assert [step["micro_batch"] for step in steps] == asked
    assert not any(step["as_loaded"] or step["replays"] for step in steps)
    has_no_count = name in ("masked in the loss", "weights by sample")
    assert ["runs twice" in note for note in ran[name]["notes"]] == [True] * has_no_count


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.stays])
def test_the_configs_sizes_stay_with_a_reason_and_a_way_out(ran, name):
    last, [note] = ran[name]["steps"][-1], ran[name]["notes"]
    assert (last["micro_batch"], last["token_budget"], last["as_loaded"]) == (MICRO_BATCH, None, note)
    assert CASES[name].stays in note and "loss_kind" in note and ran[name]["warnings"] == [note]


@pytest.mark.parametrize("name", ["masked", "by hand", "scaled sum", "negatives", "expert at zero 2"])
def test_the_users_counter_shows_no_probe_and_no_dropped_attempt(ran, name):
    assert ran[name]["seen"] == STEPS * GLOBAL_BATCH


def test_an_oom_at_the_configs_sizes_names_loss_kind_on_all_ranks(ran):
    assert all("out of memory" in message and "loss_kind" in message for message in ran["oom"])


def test_an_unknown_loss_kind_is_refused(ran):
    assert all('There is no loss_kind "mean"' in message for message in ran["wrong kind"])

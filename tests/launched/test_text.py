"""`attach` on text of uneven length, and with users' samplers and streams, against plain PyTorch."""

from itertools import pairwise

import pytest

from tests.launched import words
from tests.launched.harness import Cases
from tests.launched.words import assert_plain

ENGINES = ["pipeline", "pipeline at zero 1", "zero 0", "zero 1", "zero 2", "zero 3", "offload"]
LENGTHS = list(map(len, words.sentences()))


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("text", tmp_path_factory.mktemp("texts"))


def in_steps(streams, size=8):
    """The samples in the order of the steps, each of which takes the next `size` of every stream."""
    return [index for first in range(0, 69, size) for each in streams for index in each[first : first + size]]


@pytest.mark.parametrize("kind", [*ENGINES, "2 × 2", "four ranks"])
def test_regrouped_steps_give_the_weights_of_whole_steps(ran, kind):
    if kind not in ENGINES:
        ran = Cases("text", ran.folder, 4)
    steps = ran["regrouped", kind]["steps"]
    assert_plain(ran["regrouped", kind])
    assert sum(step["tokens"] for step in steps[:5]) == sum(LENGTHS)
    assert len({step["token_budget"] for step in steps}) > 1
    assert all(step["tokens"] <= step["padded_tokens"] < 2 * step["tokens"] for step in steps)


def test_the_caps_hold_and_the_record_counts_the_micro_batches(ran):
    result = ran["capped"]
    assert_plain(result)
    for shapes in result["shapes"]:
        assert len(shapes) == sum(step["accumulation"] for step in result["steps"])
        assert all(samples <= 5 and samples * length <= 40 for samples, length in shapes)
    assert max(step["token_budget"] for step in result["steps"]) <= 40


def test_max_micro_batch_caps_the_search_by_samples(ran):
    assert_plain(ran["counted"])
    assert {step["micro_batch"] for step in ran["counted"]["steps"]} <= {1, 2}


def test_an_oom_lowers_the_token_budget_and_the_step_runs_again(ran):
    assert_plain(ran["oom"])
    replayed = [step for step in ran["oom"]["steps"] if step["replays"]]
    assert 1 <= len(replayed) <= 2 and all(step["change"]["reason"] == "out_of_memory" for step in replayed)


def test_padding_to_a_fixed_length_counts_towards_the_tokens(ran):
    assert_plain(ran["fixed"])
    assert ran["fixed"]["steps"][-1]["padded_tokens"] == 16 * 32
    assert all(samples * length <= 100 for samples, length in ran["fixed"]["shapes"])


def test_metrics_are_weighted_like_the_loss_and_need_not_come_from_every_rank(ran):
    for step in ran["regrouped", "zero 2"]["steps"] + ran["stream", "replayed"]["steps"]:
        assert step["metrics"]["twice"] == pytest.approx(2 * step["loss"], abs=1e-5)
    assert ran["regrouped", "zero 2"]["steps"][0]["metrics"]["rank"] == 1


@pytest.mark.parametrize("how", ["length_fn", "shapes"])
def test_rare_long_samples_stay_within_the_budget(ran, how):
    steps = ran["rare", how]
    assert all(max(step["peak_bytes"]) <= step["budget_bytes"][0] for step in steps[1:])
    assert max(step["micro_batch"] for step in steps[5:]) >= 4
    size = "token_budget" if how == "length_fn" else "micro_batch"
    shrinks = [
        (a[size], b[size]) for a, b in pairwise(steps) if (b["change"] or {}).get("reason") == "memory"
    ]
    assert all(after < before for before, after in shrinks) and (shrinks or how == "length_fn")


def test_samples_that_cannot_be_padded_stay_at_micro_batch_1(ran):
    assert {step["micro_batch"] for step in ran["no pad"]} == {1}


@pytest.mark.parametrize("case", ["uneven", "regrouped", "replayed", "one worker"])
def test_streams_that_end_at_different_times_lose_no_sample(ran, case):
    result = ran["stream", case]
    assert [step["samples"] for step in result["steps"]] == [16, 16, 11, 8, 8, 3] * 2
    assert result["epochs"] == 2 and any(step["replays"] for step in result["steps"]) == (case == "replayed")
    assert_plain(result, order=in_steps(words.UNEVEN_STREAMS) * 2)


@pytest.mark.parametrize(
    ("case", "order"),
    [
        ("drop_last", in_steps(words.UNEVEN_STREAMS)[:32]),
        ("empty", list(range(43))),
        ("the same", list(range(69))),
        ("pipeline", list(range(69))),
    ],
)
def test_other_streams(ran, case, order):
    assert sum(step["samples"] for step in ran["stream", case]["steps"]) == 2 * len(order)
    assert_plain(ran["stream", case], order=order * 2)


@pytest.mark.parametrize(("how", "reads"), [("skipping", 43), ("state", 43 - 16)])
def test_a_stream_resumes(ran, how, reads):
    assert_plain(ran["resumed", how], order=in_steps(words.UNEVEN_STREAMS))
    assert ran["resumed", how]["reads"] == reads and len(ran["resumed", how]["steps"]) == 6


def test_a_sampler_gives_the_order_and_drop_last_the_whole_steps(ran):
    first, second = ran["sampled"]["orders"]
    assert first != second and all(index % 3 < 2 for index in first + second)
    assert len(ran["sampled"]["steps"]) == 4
    assert_plain(ran["sampled"], order=first[:32] + second[:32])


def test_what_cannot_work_is_refused_on_all_ranks(ran):
    assert ran["refused"]
    for expected, messages in ran["refused"].items():
        assert messages and all(expected in message for message in messages), (expected, messages)

"""The speed-ups in a Trainer on two ranks, against the unmodified Trainer."""

import pytest

from dsbatch.policy.speedups import NAMES
from tests.launched.harness import Cases
from tests.launched.reference import largest_difference
from tests.launched.test_attach_trainer import assert_same

WITHOUT_ZERO = ["checkpointing", "chunked_loss", "packing"]
ON_IN_THE_END = {
    "ZeRO 0": WITHOUT_ZERO,
    **dict.fromkeys(["ZeRO 2", "ZeRO 3", "LoRA", "evaluation", "token mean", "subclass"], NAMES),
    **dict.fromkeys(["auto", "adapted head", "casting"], NAMES),
    **dict.fromkeys(["SFT at ZeRO 2", "SFT at ZeRO 3"], ("checkpointing", "packing", "zero")),
    "as loaded": ["checkpointing", "chunked_loss", "zero"],
    **dict.fromkeys(["reader", "keeper"], ("checkpointing", "zero")),
    "negatives": ["checkpointing"],
    "rescaling": ["chunked_loss", "packing", "zero"],
    "dynamic rope": ["checkpointing", "chunked_loss", "zero"],
    "router": ["chunked_loss", "zero"],
    **dict.fromkeys(["none", "perturbing", "decaying", "regularising"], ()),
}


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("speedups", tmp_path_factory.mktemp("speedups"))


@pytest.mark.parametrize("name", ON_IN_THE_END)
def test_the_weights_and_the_logs_are_the_unmodified_trainers(ran, name):
    ours, plain = ran[name]
    assert_same(ours, plain)
    first, *_, last = ours["steps"]
    assert (first["speedups"], first["checkpointed_layers"]) == (None, 2)
    assert list(last["speedups"] or ()) == list(ON_IN_THE_END[name]), ours["warnings"]
    assert last["checkpointed_layers"] == (0 if "checkpointing" in ON_IN_THE_END[name] else 2)


@pytest.mark.parametrize(("name", "cause"), [("reader", "reads the logits"), ("keeper", "keeps the logits")])
def test_code_that_needs_the_logits_late_gets_them_and_the_step_is_still_regrouped(ran, name, cause):
    ours, _ = ran[name]
    assert ["chunked_loss" in step["speedups"] for step in ours["steps"][1:]] == [True, True, False, False]
    assert all(step["token_budget"] for step in ours["steps"][1:])
    assert any('"chunked_loss" is off' in note and cause in note for note in ours["warnings"])


@pytest.mark.parametrize("name", ["ZeRO 2", "ZeRO 3", "LoRA", "as loaded", "bf16", "SFT at ZeRO 2"])
def test_each_step_is_replayed_after_an_oom_at_a_random_operation(ran, name):
    ours, plain = ran["faults", name]
    assert [step["replays"] for step in ours["steps"]] == [0, 1, 1, 1]
    # A lost or doubled micro-batch gives 2e-2 or more.
    assert largest_difference(ours["weights"], plain["weights"]) < (3e-3 if "bf16" in name else 1e-5)


def test_a_checkpoint_resumes(ran):
    ours, plain = ran["resumed"]
    assert largest_difference(ours["weights"], plain["weights"]) < 1e-5
    assert ours["steps"][2]["speedups"] and ours["steps"][4]["speedups"]


def test_report_says_what_is_on(cli, ran):
    said = " ".join(cli("report", ran.folder_of("ZeRO 2")).stdout.split())
    assert "checkpointing (0 layers recomputed, not timed); chunked_loss (not timed); packing" in said


@pytest.mark.parametrize(
    ("case", "names"),
    [
        (0, WITHOUT_ZERO),
        (2, NAMES),
        (3, NAMES),
        ("reads logits", ["checkpointing", "zero"]),
        ("other lengths", ["checkpointing", "chunked_loss", "zero"]),
    ],
)
def test_attach_has_them_too(ran, case, names):
    ours, plain = ran["attach", case]
    assert largest_difference(ours["weights"], plain["weights"]) < 1e-5
    assert {name for step in ours["steps"][3:] for name in step["speedups"]} == set(names), ours["notes"]
    assert all(step["token_budget"] for step in ours["steps"])


@pytest.fixture(scope="module")
def on_gpus(tmp_path_factory):
    return Cases("speedups_on_gpus", tmp_path_factory.mktemp("speedups"), kind="emulated")


def assert_within_budget(run):
    assert all(max(step["peak_bytes"]) <= min(step["budget_bytes"]) for step in run["steps"])


@pytest.mark.parametrize(
    ("case", "name"), [("no checkpointing", "checkpointing"), ("logits", "chunked_loss")]
)
def test_one_sample_that_does_not_fit_is_replayed_with_less_memory(on_gpus, case, name):
    ours, plain = on_gpus[case]
    assert_same(ours, plain)
    assert [(step["replays"], name in step["speedups"]) for step in ours["steps"]] == [(1, True), (0, True)]
    assert_within_budget(ours)


def test_the_recomputed_layers_follow_the_budget(on_gpus):
    ours, plain = on_gpus["shrinking"]
    assert_same(ours, plain)
    counts = [step["checkpointed_layers"] for step in ours["steps"]]
    assert counts[2] == counts[5] == 0 < min(counts[3:5]), counts
    assert_within_budget(ours)


def test_all_speedups_run_in_bf16_at_zero_3_on_a_gpu(on_gpus):
    ours, plain, kernel_calls = on_gpus["bf16 at ZeRO 3"]
    assert kernel_calls > 2 * len(ours["steps"])
    assert list(ours["steps"][-1]["speedups"]) == list(NAMES), ours["warnings"]
    assert largest_difference(ours["weights"], plain["weights"]) < 3e-3


@pytest.mark.parametrize(("case", "replays"), [("LoRA with faults", 3), ("resumed", 0)])
def test_a_replay_and_a_resumed_job_keep_the_gradient_on_a_gpu(on_gpus, case, replays):
    ours, plain = on_gpus[case]
    assert sum(step["replays"] for step in ours["steps"]) == replays
    assert largest_difference(ours["weights"], plain["weights"]) < 1e-5


@pytest.fixture(scope="module")
def on_one_gpu(tmp_path_factory):
    return Cases("speedups_on_gpus", tmp_path_factory.mktemp("speedups"), 1, kind="emulated")


@pytest.mark.parametrize("loss_kind", ["auto", "as_loaded"])
def test_any_model_gets_checkpointing_when_one_sample_does_not_fit(on_one_gpu, loss_kind):
    ours, plain = on_one_gpu["own model", loss_kind]
    assert largest_difference(ours["weights"], plain["weights"]) < 1e-6
    assert [step["speedups"] for step in ours["steps"]] == [{"checkpointing": None}] * 4


def test_an_empty_list_turns_that_off_too(on_one_gpu):
    assert "even at the smallest micro-batch" in on_one_gpu["own model", "no speed-ups"]

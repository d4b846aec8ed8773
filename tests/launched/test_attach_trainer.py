"""`attach_trainer` against the unmodified Trainer, on two ranks."""

import pytest

from tests.launched.harness import DEVICE, GPUS, Cases, steps_of
from tests.launched.reference import largest_difference

FREE = [
    *(f"ZeRO {stage}" for stage in range(4)),
    *("too small", "one batch", "own counts", "evaluation", "workers", "rebalanced", "checkpointing", "LoRA"),
    *("flattened", "stream", "sample mean", "classifier", "SFT", "DPO", "reward"),
    *("label smoothing", "token mean", "T5", "Whisper", "tagger", "regression", "SFT subclass"),
    *("DDP", "DDP classifier", "LLaVA", "Qwen2-VL", "ViT", "GRPO", "GRPO by sample"),
]
NOTED = {
    "dispatched stream": "dispatch_batches",
    "SFT with a term": "a term that dsbatch does not know",
    "DPO with sft": 'the "sft" loss',
    "negatives": "in-batch negatives",
    "DDP with buffers": "BatchNorm",
    "own backward": "training_step has code of its own",
    "evaluated first": "do not average their gradients",
    "KTO": "KL term",
    "ORPO": "chosen tokens",
    "experts": 'With loss_kind "approximate", dsbatch regroups all the same',
    "GRPO by token": "GRPO's loss",
    "RLOO": "TRL's RLOOTrainer",
    "masked": "the collator is random",
    "masked with a seed": "the collator is random",
}
AS_LOADED = "negatives", "SFT with a term", "DPO with sft", "DDP with buffers", "ORPO", "experts"
NOT_REGROUPED = *AS_LOADED, "rebalanced", "KTO", "GRPO by token", "RLOO", "own backward", "evaluated first"
TOLERANCE = 1e-5 if DEVICE == "cpu" else 1e-4


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    return Cases("attach_trainer", tmp_path_factory.mktemp("trainer"))


def assert_same(ours, theirs):
    assert largest_difference(ours["weights"], theirs["weights"]) < TOLERANCE
    for name in ("loss", "eval_loss", "grad_norm", "learning_rate", "epoch", "step"):
        logged, expected = ([each[name] for each in run["logs"] if name in each] for run in (ours, theirs))
        assert logged == pytest.approx(expected, abs=10 * TOLERANCE), name


@pytest.mark.parametrize("name", [*FREE, *NOTED])
def test_the_weights_and_the_logs_are_the_unmodified_trainers(ran, name):
    monitored = ran[name]["monitored"]
    assert_same(monitored, ran[name]["plain"])
    assert monitored["warnings"] == monitored["summary"]["notes"]
    assert NOTED[name] in monitored["warnings"][0] if name in NOTED else not monitored["warnings"]


@pytest.mark.parametrize("name", [each for each in (*FREE, *NOTED) if each not in NOT_REGROUPED])
def test_the_samples_were_regrouped(ran, name):
    as_loaded = {"too small": (1, 4), "one batch": (6, 1)}.get(name, (3, 2))
    steps = [
        each for each in steps_of(ran.folder_of(name) / "dsbatch") if each["samples"] == each["global_batch"]
    ]
    assert {(each["micro_batch"], each["accumulation"]) for each in steps} - {as_loaded}


@pytest.mark.parametrize("name", ["T5", "Whisper", "tagger"])
def test_lone_samples_are_merged_under_a_mean_over_tokens(ran, name):
    assert max(each["micro_batch"] for each in steps_of(ran.folder_of(name) / "dsbatch")) > 1


@pytest.mark.parametrize("name", AS_LOADED)
def test_a_loss_across_samples_runs_as_loaded(ran, name):
    steps = steps_of(ran.folder_of(name) / "dsbatch")
    assert [(each["micro_batch"], each["accumulation"]) for each in steps] == [(3, 2), (3, 2), (3, 1)]
    assert all(each["token_budget"] is None and "max_tokens" in each["as_loaded"] for each in steps)


@pytest.mark.parametrize("name", ["KTO", "ORPO", "experts", "GRPO by token"])
def test_such_a_job_still_recomputes_fewer_layers(ran, name):
    assert "checkpointing" in steps_of(ran.folder_of(name) / "dsbatch")[1]["speedups"]


@pytest.mark.parametrize("name", ["LLaVA", "Qwen2-VL"])
def test_samples_with_and_without_images_are_regrouped_under_zero(ran, name):
    steps = steps_of(ran.folder_of(name) / "dsbatch")
    assert all(step["token_budget"] and not step["as_loaded"] for step in steps[1:])


@pytest.mark.parametrize("name", ["LLaVA", "Qwen2-VL", "ViT", "Whisper"])
def test_images_and_audio_are_regrouped_on_gpus_too(tmp_path, name):
    runs = Cases("attach_trainer", tmp_path, kind=GPUS)[name]
    assert_same(runs["monitored"], runs["plain"])
    assert not runs["monitored"]["warnings"]


def test_a_sample_that_does_not_fit_gets_advice_for_a_trainer(ran):
    assert "shorter samples, LoRA or DeepSpeed's ZeRO" in ran["lone sample"]
    assert "pipeline" not in ran["lone sample"]


def test_grpo_generates_once_for_a_step_that_is_replayed(ran):
    ours, theirs = (ran["GRPO"][kind]["logs"] for kind in ("replayed", "plain"))
    for name in ("reward", "num_tokens", "completions/mean_length"):
        assert [log[name] for log in ours] == pytest.approx([log[name] for log in theirs]), name


def test_report_and_diagnose_say_why_steps_ran_as_loaded(cli, ran):
    for command in ("report", "diagnose"):
        said = " ".join(cli(command, ran.folder_of("negatives")).stdout.split())
        assert all(words in said for words in ("In 3 of 3 steps", "in-batch negatives", "loss_kind")), said
        assert "collator" not in said


@pytest.mark.parametrize(
    "name", ["ZeRO 0", "ZeRO 2", "ZeRO 3", "DPO", "token mean", "DDP", "GRPO", "KTO", "ORPO"]
)
def test_a_step_is_replayed_after_an_oom_on_one_rank(ran, name):
    replayed = ran[name]["replayed"]
    assert_same(replayed, ran[name]["plain"])
    assert replayed["summary"]["replays"] == replayed["logs"][-1]["dsbatch/replays"] == 1


def test_a_replay_drops_the_gradient_of_a_weight_outside_the_model(tmp_path):
    ours, plain = Cases("attach_trainer", tmp_path, 1)["temperature"]
    assert_same(ours, plain)
    assert ours["summary"]["replays"] == 1


def test_dpo_is_regrouped_with_precomputed_reference_log_probabilities(tmp_path):
    runs = Cases("attach_trainer", tmp_path, 1)["DPO precomputed"]  # TRL caches them in rank 0's own folder.
    assert_same(runs["monitored"], runs["plain"])
    assert not runs["monitored"]["warnings"]


def test_the_trainers_loggers_get_the_sizes_and_the_memory(ran):
    logs, steps = ran["ZeRO 2"]["monitored"]["logs"], steps_of(ran.folder / "ZeRO 2/dsbatch")
    for log, step in zip(logs, steps, strict=True):
        assert (log["dsbatch/micro_batch"], log["loss"]) == (step["micro_batch"], pytest.approx(step["loss"]))
        assert log["dsbatch/peak_bytes"] == max(step["peak_bytes"]) < log["dsbatch/budget_bytes"]


def test_trls_metrics_for_each_sample_are_kept(ran):
    ours, theirs = (ran["DPO"][kind]["logs"][0] for kind in ("replayed", "plain"))
    for name in ("logps/chosen", "logps/rejected", "num_tokens"):
        assert ours[name] == pytest.approx(theirs[name], rel=1e-4), name


def test_a_checkpoint_resumes_with_the_monitor_or_without(ran):
    for run in ran["resumed"].values():
        assert largest_difference(run["weights"], ran["ZeRO 2"]["plain"]["weights"]) < TOLERANCE
    assert [each["step"] for each in steps_of(ran.folder / "saved True/dsbatch")] == list(range(6))


def test_what_is_untested_is_refused_by_name(ran):
    assert len(ran["refusals"]) == 8
    for name, message in ran["refusals"].items():
        assert name in message


def test_diagnose_and_report_take_the_trainers_output_dir(cli, ran):
    assert "Verdict: " in cli("diagnose", ran.folder_of("ZeRO 2")).stdout
    assert "6 steps" in (said := cli("report", ran.folder_of("ZeRO 2")).stdout) and "not finished" not in said

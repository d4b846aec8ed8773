"""The monitor in the real `megatron.training`, against the unmodified run."""

import json
import re

import pytest

from dsbatch.launching.launcher import free_port
from tests.launched.harness import GPUS, current_megatron, environment, steps_of
from tests.launched.pretrain_runs import (
    PROGRAM,
    assert_same,
    compared,
    distance,
    launch,
    pretrain,
    run_in,
    words_of,
)

MASKS = "--eod-mask-loss"
TP = "--tensor-model-parallel-size 2"
PP = "--pipeline-model-parallel-size 2"
VIRTUAL = f"{PP} --num-layers 4 --num-layers-per-virtual-pipeline-stage 1"
OVERLAPPED = (
    "--optimizer adam --adam-eps 1e-3 --lr 0.01 --use-distributed-optimizer --overlap-grad-reduce "
    "--overlap-param-gather --ddp-bucket-size 4000 --timing-log-level 2"
)
EXPERTS = "--num-experts 2 --disable-bias-linear --moe-router-topk 1 --moe-router-pre-softmax"
SEQUENCE_LOSS = f"{EXPERTS} --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.1"
RECOMPUTED = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"

RESIZED = {
    "DP": (MASKS, {}),
    "DP, smaller": (f"{MASKS} --micro-batch-size 8", {"faster": "smaller"}),
    "straddling": (f"{MASKS} --micro-batch-size 3 --global-batch-size 24", {}),
    "TP": (f"{MASKS} {TP}", {}),
    "PP": (f"{MASKS} {PP}", {}),
    "virtual stages": (f"{MASKS} {VIRTUAL}", {}),
    "distributed Adam": (f"{MASKS} {OVERLAPPED}", {}),
    "per-token loss": (f"{MASKS} --calculate-per-token-loss", {}),
    "a rerun": (MASKS, {"step": "rejected_loss"}),
    "a mean": (MASKS, {"step": "mean_loss"}),
    "experts": (f"{SEQUENCE_LOSS} --moe-z-loss-coeff 0.01 --expert-model-parallel-size 2", {}),
}


@pytest.mark.parametrize("name", RESIZED)
def test_other_micro_batches_give_the_weights_and_the_logs_of_the_unmodified_run(tmp_path, name):
    flags, orders = RESIZED[name]
    run = compared(tmp_path, flags, **orders)
    assert not run.notes
    assert run.sizes[-1] < run.sizes[0] if orders.get("faster") else run.sizes[-1] > run.sizes[0]
    assert len(set(run.sizes)) > 1 and f"ran at micro-batch {run.sizes[-1]}" in run.output


def test_without_the_row_weights_a_mask_would_change_the_update(tmp_path):
    plain = pretrain(tmp_path / "plain", MASKS)
    assert distance(pretrain(tmp_path / "ours", MASKS, attach={"loss_kind": "sample_mean"}), plain) > 0.05


def test_megatrons_batch_size_schedule_stays(tmp_path):
    flags = f"{MASKS} --step-batch-size-schedule"
    run = compared(tmp_path, f"{flags} 0:8,512:24")
    assert [step["global_batch"] for step in run.steps] == [8] * 4 + [24] * 4 and run.sizes[-1] > 2


@pytest.mark.parametrize("is_monitored_first", [True, False])
def test_a_checkpoint_resumes_with_dsbatch_or_without_it(tmp_path, cli, is_monitored_first):
    plain = pretrain(tmp_path / "plain", MASKS)
    saved = tmp_path / "saved"
    flags = f"{MASKS} --save {saved} --load {saved} --save-interval 4 --ckpt-format torch"
    attach = {"output_dir": None}
    first = pretrain(
        tmp_path / "first", f"{flags} --exit-interval 4", attach=attach if is_monitored_first else None
    )
    second = pretrain(tmp_path / "second", flags, attach=None if is_monitored_first else attach)
    assert_same(second._replace(logs=first.logs + second.logs), plain)
    steps = steps_of(saved / "dsbatch")
    assert [step["step"] for step in steps] == list(range(4) if is_monitored_first else range(4, 8))
    assert not is_monitored_first or steps[-1]["micro_batch"] > 2
    assert "samples/s" in cli("report", saved).stdout and "compute" in cli("diagnose", saved).stdout


def test_the_micro_batch_keeps_to_its_cap(tmp_path):
    run = compared(tmp_path, f"{MASKS} --micro-batch-size 8", attach={"max_micro_batch": 2})
    assert run.sizes[0] == 8 and max(run.sizes[1:]) == 2


KEPT = {
    "aux_loss": (f"{EXPERTS} --moe-aux-loss-coeff 0.1", None, "--moe-router-load-balancing-type aux_loss"),
    "spiky": ("--check-for-spiky-loss", None, "--check-for-spiky-loss"),
    "squared": ("", "squared_loss", "the loss is not the mean"),
    "normalised": ("", "normalised_losses", "the loss is not the mean"),
    "two batches": ("", "two_batches", "one batch for each micro-batch"),
    "fixed size": ("", "fixed_size", "a micro-batch of another size fails"),
}


@pytest.mark.parametrize("name", KEPT)
def test_a_job_that_depends_on_its_micro_batch_keeps_it(tmp_path, name):
    flags, step, cause = KEPT[name]
    run = compared(tmp_path, flags, step=step)
    [note] = run.notes
    assert note.startswith("dsbatch keeps --micro-batch-size 2, as") and cause in note
    assert set(run.sizes) == {2} and run.steps[-1]["as_loaded"] == note


def test_an_oom_in_the_first_step_does_not_cut_batches_that_must_stay_whole(tmp_path):
    run = compared(tmp_path, "--micro-batch-size 8", step="two_batches", ooms=[[1, 0, "forward", 1]])
    assert set(run.sizes) == {8} and "one batch for each micro-batch" in run.notes[0]


def test_virtual_stages_keep_their_sizes_if_no_other_size_fills_their_groups(tmp_path):
    group = "--microbatch-group-size-per-virtual-pipeline-stage 3"
    run = compared(tmp_path, f"{VIRTUAL} {group} --train-iters 3", attach={"max_micro_batch": 1})
    assert set(run.sizes) == {2} and group in run.notes[0]


def test_a_pipeline_whose_script_takes_only_one_size_is_told_the_way_out(tmp_path):
    code, output = launch(tmp_path, PP, attach={}, step="fixed_size")
    assert code and 'needs a micro-batch of 2, restart with loss_kind "as_loaded"' in output


@pytest.mark.parametrize("flags", ["", PP])
def test_a_step_whose_loss_changes_in_mid_run_is_taken_again_as_loaded(tmp_path, flags):
    run = compared(tmp_path, flags, step="late_mask")
    assert run.sizes[3] > 2 and set(run.sizes[4:]) == {2}


REPLAYED = {
    "DP": MASKS,
    "TP": f"{MASKS} {TP}",
    "overlapped": f"{MASKS} {OVERLAPPED}",
    "experts": SEQUENCE_LOSS,
}


@pytest.mark.parametrize("name", REPLAYED)
def test_an_oom_on_one_rank_is_replayed(tmp_path, name):
    ooms = [[1, 0, "backward", 2], [0, 3, "forward", 2], [1, 5, "backward", 2]]
    run = compared(tmp_path, f"{REPLAYED[name]} --micro-batch-size 8", ooms=ooms)
    assert [step["replays"] for step in run.steps] == [1, 0, 0, 1, 0, 1, 0, 0]
    assert run.sizes[0] == 4 and run.sizes[-1] == 1


def test_at_sizes_that_must_stay_an_oom_is_replayed_with_recomputation_and_the_same_dropout(tmp_path):
    flags = f"{KEPT['aux_loss'][0]} --hidden-dropout 0.1 --attention-dropout 0.1"
    run = compared(tmp_path, flags, ooms=[[1, 2, "backward", 3]])
    assert set(run.sizes) == {2} and run.steps[2]["replays"] == 1 and run.steps[2]["checkpointed_layers"] == 2


def test_an_oom_on_a_pipeline_names_the_flags_to_restart_with(tmp_path):
    code, output = launch(tmp_path, f"{PP} --micro-batch-size 4", attach={}, ooms=[[1, 1, "forward", 1]])
    [message] = re.findall("dsbatch: Rank 1 ran out of memory in iteration 2.*", output)
    assert code and f"cannot be replayed with {PP}" in message
    assert f"--micro-batch-size 2 {RECOMPUTED}" in message and "--memory-budget" in message


def test_dsbatch_run_monitors_a_script_that_knows_nothing_of_it(tmp_path, cli):
    plain = pretrain(tmp_path / "plain", MASKS)
    launcher = "torchrun", "--nproc_per_node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()
    program = (
        *PROGRAM,
        json.dumps({"folder": str(tmp_path), "ooms": [[1, 2, "forward", 1]]}),
        *words_of(MASKS),
    )
    variables = environment(2, GPUS, current_megatron(), forks=False)
    result = cli("run", "-o", tmp_path, "--", *launcher, *program, env=variables)
    assert result.returncode == 0 and "Megatron's trainer is monitored" in result.stderr.splitlines()[-1]
    run = run_in(tmp_path, result.stdout)
    assert distance(run, plain) < 1e-5 and run.steps[2]["replays"] == 1


def test_a_trainer_whose_internals_differ_is_left_alone_by_name(tmp_path):
    run = compared(tmp_path, "", is_fork=True)
    assert not run.steps and "a version of Megatron that has no model in train_step" in run.notes[0]

"""Jobs that meet damage, masked targets or a fault give the right weights, or else the real cause."""

import json
import shutil
from functools import cache

import pytest
import torch

from dsbatch.data.sampling import epoch_order
from dsbatch.records import checkpoints
from dsbatch.units import GIB
from tests.launched import text_jobs
from tests.launched.harness import (
    TOYS,
    TRAIN,
    environment,
    job,
    run_ranks,
    start_ranks,
    steps_of,
    summary_of,
    weights_of,
)
from tests.launched.ranks import faults
from tests.launched.reference import largest_difference

FAULTS = "tests.launched.ranks.faults"
LOSSES = ["nan_gradient", "nan_loss_alone", "nan_gradient_alone", "nan_once", "full_disk"]
MASKED = {"model": f"{FAULTS}:tiny_model", "dataset": f"{FAULTS}:prompts", "global_batch": 16, "lr": 0.5}
WEIGHTED = {
    "masked": {"micro_batch": 1, "loss": f"{FAULTS}:token_loss"},
    "masked pipeline": {"micro_batch": 4, "stages": 2, "cuts": [2], "loss": f"{FAULTS}:token_loss"},
    "masked in the loss": {"micro_batch": 2, "loss": f"{FAULTS}:odd_loss"},
    "summed pipeline": {"micro_batch": 4, "stages": 2, "cuts": [2], "loss": f"{FAULTS}:summed_loss"},
    "own weight": {"micro_batch": 2, "loss": f"{FAULTS}:odd_loss", "loss_weight": f"{FAULTS}:count_odd"},
}
TEXT = "tests.launched.text_jobs"
TEXT_JOBS = {
    "pairs": {"dataset": "pairs", "collate": "pad_pairs", "monitor": {}},
    "regrouped pipeline": {"dataset": "dicts", "collate": "pad_dicts", "length": "length", "stages": 2},
    "masks": {
        "model": "Masked",
        "dataset": "dicts",
        "collate": "pad_and_mask",
        "length": "length",
        "loss_weight": "count_labels",
        "monitor": {"max_tokens": 50, "max_micro_batch": 4},
    },
}
OTHER_TEXT_JOBS = {
    "even dicts": {"dataset": "even_dicts"},
    "unpadded": {"dataset": "pairs"},
    "fixed length": TEXT_JOBS["masks"] | {"stages": 2, "collate": "pad_dicts", "model": "Baked"},
    "wrong length": TEXT_JOBS["pairs"] | {"length": "count_labels"},
}


def text_job(**section):
    named = {"model": "model", "loss": "loss"} | section
    named = {key: f"{TEXT}:{value}" if isinstance(value, str) else value for key, value in named.items()}
    return named | {"global_batch": 16, "micro_batch": 4}


def zero_some_bytes(path):
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2] + bytes(512) + content[len(content) // 2 + 512 :])


SAVING = {"micro_batch": 16, "checkpoint_every": 2, "max_steps": 12}
SECTIONS = {
    **{name: SAVING | {"loss": f"{FAULTS}:{name}", "dataset": f"{TOYS}:of_2048"} for name in LOSSES},
    **{
        name: {"dataset": f"{FAULTS}:{name}", "max_steps": 9, "num_workers": int(name == "killing")}
        for name in ("resetting", "killing", "stalling", "rarely_masked")
    },
    **{name: MASKED | section for name, section in WEIGHTED.items()},
    **{name: text_job(**section) for name, section in (TEXT_JOBS | OTHER_TEXT_JOBS).items()},
    **dict.fromkeys(["whole", "damaged", "ruined"], SAVING),
}
DAMAGED_STEPS = {"damaged": [12], "ruined": [10, 12]}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("faults")


@cache
def outcome(folder, name):
    """The exit code and the output of dsbatch's entry point on the job."""
    if name in DAMAGED_STEPS:
        assert outcome(folder, "whole")[0] == 0
        shutil.copytree(folder / "whole", folder / name)
        (folder / name / "summary.json").unlink()
        for step in DAMAGED_STEPS[name]:
            zero_some_bytes(folder / name / f"checkpoints/step-{step}/state-0-0.pt")
        with (folder / name / "steps.jsonl").open("ab") as file:
            file.write(bytes(700))
    file = folder / f"{name}.json"
    file.write_text(json.dumps(job(folder / name, **SECTIONS[name])))
    return run_ranks(2, TRAIN, "--config", file, kind="cpu", variables={"DSBATCH_HANG_SECONDS": "3"})


@pytest.mark.parametrize(
    ("name", "exit_code", "words"),
    [
        ("resetting", 1, ["Rank 1 failed", "lose_the_connection", "ConnectionResetError"]),
        ("killing", 1, ["Rank 1: A loader worker was killed"]),
        ("stalling", 0, ["Rank 1 has spent", "is reading its dataset, in stall (", "faults.py:"]),
        ("rarely_masked", 0, ["Done"]),
        ("nan_once", 0, ["not finite in 1 step", "Done"]),
        ("even dicts", 0, ["Done"]),
        ("unpadded", 1, ["differ in shape", '"collate" in a job']),
        ("fixed length", 1, ["at another length than the traced one"]),
        ("wrong length", 1, ["It must take one sample"]),
        ("ruined", 2, ["step-12/state-0-0.pt is damaged", "--overwrite"]),
    ],
)
def test_the_real_cause_is_shown(folder, name, exit_code, words):
    code, output = outcome(folder, name)
    assert code == exit_code and all(each in output for each in words), output


@pytest.mark.parametrize("name", LOSSES[:3])
def test_a_run_that_diverges_stops_and_keeps_its_finite_checkpoints(folder, name):
    code, output = outcome(folder, name)
    assert code == 1 and "diverged" in output and "checkpoints/step-4" in output and "Done" not in output, (
        output
    )
    assert [path.name for path in checkpoints.listed(folder / name)] == ["step-4", "step-2"]
    assert len(steps_of(folder / name)) <= 8 and not (folder / name / "model.pt").exists()


def test_a_checkpoint_that_cannot_be_written_leaves_the_earlier_ones_and_no_traceback(folder):
    code, output = outcome(folder, "full_disk")
    assert code == 2 and "File too large" in output and "Traceback" not in output, output
    assert sorted(path.name for path in (folder / "full_disk/checkpoints").iterdir()) == ["step-2", "step-4"]


def test_a_damaged_checkpoint_and_log_cost_only_the_steps_since_the_one_before(folder):
    code, output = outcome(folder, "damaged")
    assert code == 0 and "checksum is wrong" in output and "checkpoint at step 10" in output, output
    assert largest_difference(weights_of(folder / "damaged"), weights_of(folder / "whole")) == 0
    assert [step["step"] for step in steps_of(folder / "damaged")] == list(range(12))


@pytest.mark.parametrize("name", WEIGHTED)
def test_masked_targets_give_the_weights_of_whole_batches(folder, name):
    torch.manual_seed(0)
    model, data, loss = (
        faults.tiny_model(),
        faults.prompts()[0],
        getattr(faults, WEIGHTED[name]["loss"].partition(":")[2]),
    )
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.5, 0.9), []
    for indices in torch.tensor(epoch_order(48, 0, 0)).split(16):
        optimizer.zero_grad()
        losses.append(loss(model(data[indices][0]), data[indices][1]))
        losses[-1].backward()
        optimizer.step()
    assert outcome(folder, name)[0] == 0, outcome(folder, name)[1]
    assert largest_difference(weights_of(folder / name), model.state_dict()) < 1e-5
    assert [step["loss"] for step in steps_of(folder / name)] == pytest.approx(
        [each.item() for each in losses], abs=1e-5
    )


def test_verify_passes_a_loss_whose_masks_only_its_graph_shows(cli, write, tmp_path):
    config = job(tmp_path, **MASKED, micro_batch=8, loss=f"{FAULTS}:odd_loss")
    result = cli("verify", "--config", write(config), "--gpus", 1, "--steps", 2, env=environment(1))
    assert result.returncode == 0, result.stdout


def test_verify_names_a_loss_whose_masks_are_counted_wrongly(cli, write, tmp_path):
    section = {"loss": f"{FAULTS}:odd_loss", "loss_weight": "dsbatch:count_targets"}
    config = job(tmp_path, **MASKED, micro_batch=8, **section)
    result = cli("verify", "--config", write(config), "--gpus", 1, "--steps", 2, env=environment(1))
    assert result.returncode == 1 and "depends on how" in result.stdout and "loss_weight" in result.stdout
    assert "first layer that differs" not in result.stdout and "loss differs" not in result.stdout


@pytest.mark.parametrize("name", TEXT_JOBS)
def test_a_job_on_uneven_text_gives_the_weights_of_whole_batches(folder, name):
    model, data = text_jobs.model(), text_jobs.pairs()[0]
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9)
    for indices in torch.tensor(epoch_order(69, 0, 0)).split(16):
        optimizer.zero_grad()
        inputs, targets = text_jobs.pad_pairs([data[index] for index in indices])
        text_jobs.loss(model(inputs), targets).backward()
        optimizer.step()
    assert outcome(folder, name)[0] == 0, outcome(folder, name)[1]
    weights = {key.removeprefix("layers."): value for key, value in weights_of(folder / name).items()}
    assert largest_difference(weights, model.state_dict()) < 1e-5
    assert all(bool(step["tokens"]) == ("length" in TEXT_JOBS[name]) for step in steps_of(folder / name))


def test_a_job_evaluates_long_samples_under_its_budget(tmp_path):
    names = {"model": "Hungry", "dataset": "with_long_tests", "collate": "pad_and_mask"}
    names["length"] = "length"
    section = {key: f"{TEXT}:{name}" for key, name in names.items()}
    orders = {"job": job(tmp_path, monitor={}, **section), "resizes": [], "moves": []}
    program = "-m", "tests.launched.ranks.scripted_job", json.dumps(orders)
    start_ranks(2, *program, kind="emulated", total_bytes=GIB)

    model = text_jobs.Masked()
    model.load_state_dict(weights_of(tmp_path))
    batch = text_jobs.pad_and_mask(text_jobs.with_long_tests()[1])
    labels = batch.pop("labels")
    is_right = (model(**batch).argmax(-1) == labels)[labels != -100]
    assert summary_of(tmp_path)["test_accuracy"] == pytest.approx(is_right.float().mean().item())


def test_the_report_of_a_regrouped_run_is_in_tokens(folder, cli):
    assert outcome(folder, "masks")[0] == 0
    assert all(words in cli("report", folder / "masks").stdout for words in ("tokens/s", "padding"))

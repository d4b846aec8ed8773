"""Converted models on real pipelines, and `verify`."""

import json

import pytest
import torch
from torch.nn.functional import cross_entropy, mse_loss
from torch.utils.data import default_collate

import dsbatch
from dsbatch.models.calling import call
from dsbatch.models.dropout import zero_rates
from tests.launched import toys
from tests.launched.harness import (
    TOYS,
    Cases,
    environment,
    job,
    steps_of,
    summary_of,
    train,
    weights_of,
)
from tests.launched.reference import largest_difference, train_plainly
from tests.models import zoo

ZOO = "tests.models.zoo"
IMAGES = [
    (image, image[:2]) for image in torch.randn(32, 3, 8, 8, generator=torch.Generator().manual_seed(0))
]
MASKED = zoo.masked_data()[0]
ZERO_1 = {
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 1000},
    "zero_allow_untested_optimizer": True,
}


def quiet_gpt2():
    zero_rates(model := zoo.gpt2())
    return model


STOCK = {
    "masks and tied weights": (zoo.Masked, MASKED, cross_entropy, {}),
    "the same at zero 1": (zoo.Masked, MASKED, cross_entropy, ZERO_1),
    "the same in bf16": (zoo.Masked, MASKED, cross_entropy, {"bf16": {"enabled": True}}),
    "a frozen first stage": (zoo.frozen, MASKED, cross_entropy, {}),
    "frozen at zero 1": (zoo.frozen, MASKED, cross_entropy, ZERO_1),
    "unet": (zoo.UNet, IMAGES, mse_loss, {}),
    "gpt2": (quiet_gpt2, list(zoo.tokens()[0]), zoo.next_token, {}),
}


@pytest.mark.parametrize("name", STOCK)
def test_three_stock_stages_train_and_evaluate_as_the_unsplit_model(tmp_path, name):
    stock = Cases("conversion", tmp_path, 3)
    factory, dataset, loss_fn, extra = STOCK[name]
    torch.manual_seed(0)
    model, losses = factory(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, start in enumerate((0, 16, 0)):
        inputs, target = default_collate(dataset[start : start + 16])
        losses.append(loss_fn(call(model, inputs), target))
        if number < 2:
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
    tolerance = 0.03 if "bf16" in extra else 1e-5
    assert stock[name][0] == pytest.approx([loss.item() for loss in losses], abs=tolerance)
    assert largest_difference(stock[name][1], model.state_dict()) < tolerance


GROUPED = {"model": f"{TOYS}:normalised", "dataset": f"{TOYS}:of_109", "batch_norm_group": 4}


RESIZES = {5: 4}


def test_a_job_starts_from_a_file_and_clips_a_tied_weight_once(tmp_path):
    model = zoo.Masked()
    torch.save(model.state_dict(), tmp_path / "start.pt")
    masked = {"model": f"{ZOO}:Masked", "dataset": f"{ZOO}:masked_data", "stages": 2}
    masked["weights"] = str(tmp_path / "start.pt")
    tied = job(tmp_path / "tied", max_steps=6, clipping=0.1, activation_checkpointing=True, **masked)
    train(job(tmp_path / "tied", max_steps=3, checkpoint_every=3, clipping=0.1, **masked))
    train(tied, resizes=RESIZES)
    halved = train(job(tmp_path / "bf16", max_steps=2, extra={"bf16": {"enabled": True}}, **masked))
    losses, norms, _ = train_plainly(model, MASKED, tied, 6)
    assert min(norms) > 0.1
    assert steps_of(halved)[0]["loss"] == pytest.approx(losses[0], rel=0.02)
    assert largest_difference(weights_of(tmp_path / "tied"), model.state_dict()) < 1e-5


def test_grouped_batch_norm_learns_the_same_at_any_micro_batch(tmp_path):
    smaller, larger = (
        train(job(tmp_path / str(size), epochs=2, micro_batch=size, **GROUPED), resizes=RESIZES)
        for size in (8, 16)
    )
    assert largest_difference(weights_of(smaller), weights_of(larger)) < 1e-5


def test_grouped_batch_norm_learns_what_plain_pytorch_does_at_the_groups_size(tmp_path):
    config = job(tmp_path, epochs=2, stages=2, **GROUPED)
    train(config, resizes=RESIZES)
    torch.manual_seed(0)
    model = toys.normalised()
    train_plainly(model, toys.of_109()[0], config, 8, micro_batch=4)
    assert largest_difference(weights_of(tmp_path), model.state_dict()) < 1e-5


def test_the_monitor_keeps_to_whole_groups(tmp_path):
    train(job(tmp_path, epochs=4, monitor={}, **GROUPED), resizes=RESIZES)
    assert {step["micro_batch"] for step in steps_of(tmp_path)} <= {4, 8, 16}
    assert not summary_of(tmp_path)["notes"]


def test_a_torchvision_name_trains_and_says_what_batch_norm_changes(tmp_path):
    train(job(tmp_path, max_steps=1, stages=2, model="mobilenet_v3_small", dataset="synthetic"))
    dsbatch.build_model("mobilenet_v3_small").load_state_dict(weights_of(tmp_path), strict=True)
    assert "batch_norm_group" in summary_of(tmp_path)["notes"][0]


def verify(cli, write, tmp_path, *flags, **section):
    config = job(tmp_path, stages=2, clipping=1.0, extra={"optimizer": {"type": "Adam"}}, **section)
    return cli("verify", "--config", write(config), "--gpus", 2, *flags, env=environment(2))


def test_verify_passes_a_sound_job_and_says_what_it_changed(cli, write, tmp_path):
    section = {"model": "resnet18", "dataset": "synthetic", "cuts": [5], "loss": f"{ZOO}:rounded_by_tf32"}
    result = verify(cli, write, tmp_path, "--steps", 2, **section)
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(words in result.stdout for words in ("Dropout is off", "BatchNorm", "62 parameters"))


@pytest.mark.parametrize("fault", ["wrong_scale", "dropped_micro_batch", "untied"])
def test_verify_catches_a_planted_fault_in_an_adam_job(cli, write, tmp_path, fault):
    section = {
        "model": f"{ZOO}:{fault}",
        "dataset": f"{ZOO}:tokens",
        "loss": f"{ZOO}:next_token",
        "cuts": [2],
    }
    result = verify(cli, write, tmp_path, "--json", **section)
    answer = json.loads(result.stdout)
    assert (result.returncode, answer["ok"], answer["first_difference"]["layer"]) == (1, False, 0)
    assert [step["micro_batch"] for step in answer["steps"]] == [8, 4, 4] and answer["steps"][0][
        "loss_matches"
    ]
    differing = {each["parameter"]: each["scale"] for each in answer["steps"][0]["differences"]}
    if fault == "wrong_scale":
        assert list(differing.values()) == pytest.approx([2] * 5, rel=0.01)
    assert fault != "untied" or differing.keys() == {"0.weight", "3.weight"}

"""Each built-in model on two stages computes what plain PyTorch does."""

import shutil

import pytest
import torchvision

import dsbatch
from dsbatch.job_files.job import job_for
from dsbatch.job_files.syntax.document import Document
from dsbatch.train.datasets.loading import load_datasets
from tests.launched.harness import DEVICE, job, steps_of, summary_of, train, weights_of
from tests.launched.reference import largest_difference, train_plainly

CUTS = {"resnet18": (3, 8), "resnet18-cifar": (1, 6), "vgg11": (4, 9), "vgg11-cifar": (2, 8)}
CLIPPING = (0.0, 0.05)
STEPS = 3


def cuts_of(model, clipping):
    """VGG11 takes long, so each of its cuts runs with one clipping."""
    return [CUTS[model][CLIPPING.index(clipping)]] if model == "vgg11" else CUTS[model]


def config(folder, model, name, **settings):
    common = {"global_batch": 16, "micro_batch": 8, "lr": 0.01, "max_steps": STEPS, "seed": 3}
    common["checkpoint_every"] = False
    return job(folder / model / name, model=model, dataset="synthetic", **(common | settings))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Trains a job once, and returns its folder."""
    folder = tmp_path_factory.mktemp("models")
    done = {}

    def run(model, name, **settings):
        if (model, name) not in done:
            done[model, name] = train(config(folder, model, name, **settings))
        return done[model, name]

    yield run
    shutil.rmtree(folder)  # VGG11 is half a gigabyte a run.


def two_stages(runs, model, clipping, cut):
    return runs(model, f"{clipping}-{cut}", stages=2, cuts=[cut], clipping=clipping)


@pytest.mark.parametrize("clipping", CLIPPING)
@pytest.mark.parametrize("name", CUTS)
def test_two_stages_give_plain_pytorchs_loss_and_weights(runs, tmp_path, name, clipping):
    model = (
        dsbatch.build_model(name) if "cifar" in name else getattr(torchvision.models, name)(num_classes=10)
    )
    # The starting weights come from one stage and another micro-batch, so a match shows they do not vary.
    start = weights_of(runs(name, "start", max_steps=0, micro_batch=2))
    model.load_state_dict(start, strict=True)
    plain = config(tmp_path, name, "", clipping=clipping)
    dataset, _ = load_datasets(job_for(Document("job", "", plain), 1))
    losses, norms, _ = train_plainly(model, dataset, plain, STEPS, micro_batch=8, device=DEVICE)
    assert min(norms) > 2 * clipping

    for cut in cuts_of(name, clipping):
        run = two_stages(runs, name, clipping, cut)
        ours = weights_of(run)
        assert [step["loss"] for step in steps_of(run)] == pytest.approx(losses, abs=1e-4)
        assert largest_difference(ours, model.state_dict()) < 1e-4
        # A clipped update can itself be under 1e-4, so compare the updates too.
        for key, weight in model.named_parameters():
            assert (ours[key] - weight).norm() <= 0.02 * (weight - start[key]).norm() + 1e-6, key
        assert (summary_of(run)["cuts"], summary_of(run)["test_accuracy"]) == ([cut], None)


def test_timing_the_layers_changes_no_weight(runs):
    balanced = runs("resnet18", "balanced", stages=2, channels_last=False, deferred_gradients=False)
    assert len(summary_of(balanced)["cuts"]) == 1
    assert largest_difference(weights_of(balanced), weights_of(two_stages(runs, "resnet18", 0.0, 3))) < 1e-4


def test_channels_last_in_some_layers_and_a_fused_update_change_no_weight(runs):
    weights = []
    for name, channels_last, fused in (("adam", False, False), ("options", 5, True)):
        extra = {"optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "eps": 1e-3, "fused": fused}}}
        weights.append(
            weights_of(runs("resnet18", name, channels_last=channels_last, max_steps=1, extra=extra))
        )
    assert largest_difference(*weights) < 1e-4


def test_auto_stages_are_settled_before_the_first_step(tmp_path):
    train(job(tmp_path, stages="auto", max_steps=3, monitor={}))
    summary, steps = summary_of(tmp_path), steps_of(tmp_path)
    assert summary["job"]["dsbatch"]["stages"] == "auto"
    assert len(summary["cuts"]) + 1 == summary["stages"] == 2 // steps[0]["data_parallel"]
    assert {step["samples"] for step in steps} == {32}

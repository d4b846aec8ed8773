import pytest
import torch
import torchvision
from torch import nn

import dsbatch
from dsbatch.errors import DsbatchError
from dsbatch.job_files.job import job_for, read_job
from dsbatch.models.batch_norm import lone_samples_on_running_statistics
from dsbatch.models.dry_run import make_dry_run
from dsbatch.models.layers import unsplit_state
from dsbatch.models.lazy_model import LazyModel

HERE = "tests.models.test_lazy_model"
IMAGE = torch.zeros(1, 3, 32, 32)


def lazy_model_of(name, classes, seed, example=IMAGE, **section):
    section |= {"model": name, "num_classes": classes, "seed": seed}
    job = job_for(read_job("demo", [f"dsbatch.{key}={value}" for key, value in section.items()]), 2)
    return LazyModel.of(job, example, as_layers=True)


def built(lazy_model):
    return nn.Sequential(*map(lazy_model.build, range(len(lazy_model.layers))))


@pytest.mark.parametrize(
    ("name", "layers"), [("resnet18", 10), ("resnet18-cifar", 10), ("vgg11", 11), ("vgg11-cifar", 9)]
)
def test_the_layers_are_the_unsplit_model(name, layers):
    lazy_model = lazy_model_of(name, 7, seed=0)
    assert len(lazy_model.layers) == layers
    assert all(p.is_meta for module in lazy_model.modules() for p in module.parameters())

    chain = built(lazy_model).eval()
    whole = (
        dsbatch.build_model(name, 7) if "cifar" in name else getattr(torchvision.models, name)(num_classes=7)
    )
    state = unsplit_state(chain)
    for key, theirs in whole.state_dict().items():
        if theirs.min() == theirs.max():
            assert torch.equal(state[key], theirs), key
        elif theirs.numel() > 1000:
            assert state[key].std().item() == pytest.approx(theirs.std().item(), rel=0.1), key
    whole.load_state_dict(state, strict=True)
    images = torch.randn(2, 3, 32, 32)
    assert torch.equal(chain(images), whole.eval()(images))


def test_a_layers_weights_depend_on_the_seed_and_its_index_alone():
    def weights(seed, index):
        return next(lazy_model_of("resnet18", 10, seed).build(index).parameters())

    first = weights(5, 2)
    torch.manual_seed(99)
    state = torch.get_rng_state()
    assert torch.equal(first, weights(5, 2))
    assert not any(torch.equal(first, other) for other in (weights(5, 1), weights(6, 2), weights(6, 1)))
    assert torch.equal(state, torch.get_rng_state())


def one_relu_throughout(num_classes):
    relu = nn.ReLU()
    return nn.Sequential(nn.Linear(4, 4), relu, nn.Linear(4, 4), relu, nn.Linear(4, num_classes))


def tied():
    linear = nn.Linear(4, 4)
    return nn.Sequential(linear, linear)


class Residual(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 4))

    def forward(self, value):
        return value + super().forward(value)


@pytest.mark.parametrize(("factory", "arguments"), [(one_relu_throughout, (3,)), (Residual, ()), (tied, ())])
def test_a_factory_gives_the_model_that_it_would_under_the_seed(factory, arguments):
    chain = built(lazy_model_of(f"{HERE}:{factory.__name__}", 3, 4, torch.zeros(1, 4)))
    torch.manual_seed(4)
    whole, inputs = factory(*arguments), torch.randn(5, 4)
    assert torch.equal(chain(inputs), whole(inputs))
    assert list(unsplit_state(chain)) == list(whole.state_dict())


def test_the_children_of_a_sequential_are_its_layers():
    assert len(lazy_model_of(f"{HERE}:one_relu_throughout", 3, 0, torch.zeros(1, 4)).layers) == 5


def test_an_untraceable_model_is_one_layer_with_the_reason():
    lazy_model = lazy_model_of("tests.models.zoo:Gated", 3, 0, torch.zeros(1, 6))
    assert len(lazy_model.layers) == 1 and "gate (Gate)" in lazy_model.obstacle


@pytest.mark.parametrize("form", ["plain", "old", "wrapped", "safetensors"])
def test_weights_come_from_the_files_that_people_have(tmp_path, form):
    state, file = torchvision.models.resnet18(num_classes=3).state_dict(), tmp_path / "weights"
    given = {key: value for key, value in state.items() if form != "old" or "num_batches" not in key}
    if form == "safetensors":
        pytest.importorskip("safetensors.torch").save_file(given, file)
    else:
        wrapped = {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in given.items()}}
        torch.save(
            wrapped if form == "wrapped" else given, file, _use_new_zipfile_serialization=form != "old"
        )
    torch.testing.assert_close(
        unsplit_state(built(lazy_model_of("resnet18", 3, 0, weights=file))), dict(state)
    )
    with pytest.raises(DsbatchError, match=r"fc.weight of shape \[3, 512\], not \[4, 512\]"):
        lazy_model_of("resnet18", 4, 0, weights=file)


@pytest.mark.parametrize("content", [None, b"", b"<html>", nn.Linear(1, 1), [1]])
def test_a_file_that_has_no_weights_is_named(tmp_path, content):
    file = tmp_path / "weights.pt"
    if content is not None:
        file.write_bytes(content) if isinstance(content, bytes) else torch.save(content, file)
    with pytest.raises(DsbatchError, match=r"weights\.pt"):
        lazy_model_of("resnet18", 3, 0, weights=file)


@pytest.mark.parametrize("name", ["no_such_module:f", f"{HERE}:missing", f"{HERE}:HERE", f"{HERE}:built"])
def test_a_factory_that_fails_is_named(name):
    with pytest.raises(DsbatchError, match=name):
        lazy_model_of(name, 3, seed=0)


def test_a_dry_run_finds_what_would_fail_in_the_first_step():
    def dry_run(name, side):
        return make_dry_run(lazy_model_of(name, 10, 0, example := torch.zeros(1, 3, side, side)), example)

    assert dry_run("resnet18", 32).needs_two_samples
    assert not dry_run("resnet18", 64).needs_two_samples
    with pytest.raises(DsbatchError, match="vgg11 fails on samples of shape 3 × 28 × 28"):
        dry_run("vgg11", 28)


def test_a_lone_sample_leaves_the_running_statistics_alone():
    norm = nn.BatchNorm1d(3)
    with lone_samples_on_running_statistics(norm):
        norm(torch.ones(1, 3))
        assert norm.training and norm.num_batches_tracked == 0
        norm(torch.ones(2, 3))
    assert norm.num_batches_tracked == 1

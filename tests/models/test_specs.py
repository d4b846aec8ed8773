"""`layer_specs` against the unsplit model, in one process. tests/launched has the real pipelines."""

import inspect
from functools import partial

import pytest
import torch
import torchvision
from deepspeed.pipe import LayerSpec, TiedLayerSpec
from torch import nn

import dsbatch
from dsbatch.models.calling import call, tensors_of
from dsbatch.models.layers import unsplit_state
from tests.models import zoo


class Stage(nn.Module):
    """Builds and runs specs as `PipelineModule` does."""

    def __init__(self, specs):
        super().__init__()
        self.built, self.forward_funcs = nn.ModuleDict(), []
        for number, spec in enumerate(specs):
            key = getattr(spec, "key", str(number))
            if key not in self.built:
                self.built[key] = spec.build()
            is_tied = getattr(spec, "forward_fn", None)
            self.forward_funcs.append(
                partial(spec.forward_fn, self.built[key]) if is_tied else self.built[key]
            )

    def forward(self, value):
        for step in self.forward_funcs:
            value = step(value)
        return value


def assert_same(model, example, others, least_layers):
    before = {name: value.clone() for name, value in model.state_dict().items()}
    specs = dsbatch.layer_specs(model, example)
    assert all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert len(specs) >= least_layers and all(isinstance(spec, LayerSpec) for spec in specs)
    stage = Stage(specs)
    state = unsplit_state(stage)
    assert state.keys() == before.keys()
    for number, inputs in enumerate(others):
        outputs = []
        for side in (model, stage):
            torch.manual_seed(0)
            side.train(number == 0)
            outputs.append(tensors_of(call(model, inputs) if side is model else stage(inputs)))
            if number == 0:
                sum(output.square().mean() for output in outputs[-1]).backward()
        torch.testing.assert_close(*outputs)
    torch.testing.assert_close(unsplit_state(stage), dict(model.state_dict()))
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            torch.testing.assert_close(state[name].grad, parameter.grad, msg=name)
    return specs


VISION = {"resnet50": 18, "vgg16_bn": 16, "densenet121": 60, "mobilenet_v3_small": 13, "efficientnet_b0": 18}
VISION |= {"convnext_tiny": 22, "regnet_y_400mf": 18, "vit_b_32": 13}


@pytest.mark.parametrize("name", VISION)
def test_torchvisions_models(name):
    model = dsbatch.build_model(name, 5, 32)
    if name.startswith("vgg"):  # The same layers, without 120 million weights to copy and compare.
        model.classifier[0], model.classifier[3] = nn.Linear(512 * 49, 8), nn.Linear(8, 4096)
    if name.startswith("vit"):
        nn.init.normal_(model.heads.head.weight)  # Zeros would hide all that comes before.
    assert_same(
        model, torch.randn(1, 3, 32, 32), [torch.randn(size, 3, 32, 32) for size in (5, 1)], VISION[name]
    )


def test_resnet18_has_its_ten_layers():
    specs = dsbatch.layer_specs(torchvision.models.resnet18(), torch.randn(2, 3, 32, 32))
    firsts = [next(iter(spec.build().unsplit_state())).removesuffix(".conv1.weight") for spec in specs]
    assert firsts == ["conv1.weight", *(f"layer{a}.{b}" for a in range(1, 5) for b in (0, 1)), "fc.weight"]


def test_a_unet_at_another_image_size():
    assert_same(zoo.UNet(), torch.randn(2, 3, 8, 8), [torch.randn(5, 3, 12, 16), torch.randn(1, 3, 4, 4)], 6)


def test_gpt2_at_another_length():
    example, *others = (torch.randint(zoo.WORDS, shape) for shape in ((2, 6), (5, 9), (1, 3)))
    specs = assert_same(zoo.gpt2(), example, others, 5)
    assert [isinstance(spec, TiedLayerSpec) for spec in specs] == [True, *[False] * (len(specs) - 2), True]


@pytest.mark.parametrize("frozen", [False, True])
def test_masks(frozen):
    example, *others = (
        (torch.randint(zoo.WORDS, shape), torch.rand(shape)) for shape in ((2, 6), (5, 9), (1, 2))
    )
    assert_same(zoo.Masked(frozen), example, others, 6)


def test_a_transformer_of_torchs_own():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 5)
    assert_same(nn.Sequential(nn.Linear(3, 8), encoder), torch.randn(2, 4, 3), [torch.randn(5, 7, 3)] * 2, 6)


def test_writes_through_views_reused_state_and_other_steps_in_training():
    assert_same(zoo.Wayward(), torch.randn(2, 6), [torch.randn(7, 6), torch.randn(1, 6)], 4)


def test_a_branch_on_values_is_named_with_its_line_and_can_be_kept_whole():
    model, line = zoo.Gated(), inspect.getsourcelines(zoo.Gate)[1] + 2
    with pytest.raises(
        ValueError, match=rf"gate \(Gate\) at .*zoo.py:{line} \(`if value.sum\(\) > 0:`\).*keep_whole"
    ):
        dsbatch.layer_specs(model, torch.randn(2, 6))
    model.gate.keep_whole = True
    assert_same(model, torch.randn(2, 6), [torch.randn(3, 6) * sign for sign in (9, -9, 9)], 2)


class Looping(nn.Linear):
    def forward(self, value):
        return torch.stack([super(Looping, self).forward(row) for row in value])


def test_a_loop_over_the_batch_is_refused_rather_than_unrolled():
    with pytest.raises(ValueError, match="change with the batch size"):
        dsbatch.layer_specs(Looping(3, 3), torch.randn(2, 3))
    assert_same(nn.Sequential(Looping(3, 3), nn.Linear(3, 3)), torch.randn(2, 3), [torch.randn(7, 3)], 2)

import copy

import pytest
import torch
from torch import nn

from dsbatch.models.deferred_gradients import DeferredGradients


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.small = nn.Conv2d(3, 64, 1)
        self.strided = nn.Conv2d(64, 128, 3, stride=2, padding=1, groups=2)
        self.reflected = nn.Conv2d(128, 128, 3, padding=1, padding_mode="reflect")
        self.twice = nn.Linear(128, 128, bias=False)
        self.normed = nn.utils.spectral_norm(nn.Linear(128, 128))
        self.masked = nn.Linear(128, 128)

    def forward(self, images):
        hidden = self.reflected(self.strided(self.small(images)).relu_()).flatten(2).transpose(1, 2)
        return self.masked(self.normed(self.twice(self.twice(hidden).relu_()[:, 0])))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_gradients_are_autograds_and_only_large_stock_layers_wait(layout):
    torch.manual_seed(0)
    plain, deferred = Mixed().double(), DeferredGradients(lambda: 3)
    model = copy.deepcopy(plain)
    deferred.install(model.modules())
    batches = [torch.randn(size, 3, side, side).double() for size, side in ((2, 4), (1, 4), (2, 3))]
    for each in (plain, model):
        each.masked.weight.register_hook(torch.triu)
        for batch in batches:
            each(batch.contiguous(memory_format=layout)).square().sum().backward()
    assert {name for name, p in model.named_parameters() if p.grad is None} == {
        "strided.weight",
        "twice.weight",
    }
    assert deferred.compute()
    assert not deferred.compute()
    for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
        assert ours.grad.stride() == theirs.grad.stride()


def test_a_large_gradient_is_written_to_the_same_memory_in_each_step():
    layer, deferred, addresses = nn.Linear(4096, 2100, bias=False), DeferredGradients(lambda: 1), set()
    deferred.install([layer])
    for value in torch.randn(3, 2, 4096):
        layer(value).sum().backward()
        deferred.compute()
        torch.testing.assert_close(layer.weight.grad, value.sum(0).expand(2100, -1))
        addresses.add(layer.weight.grad)
        layer.zero_grad()
    assert len({each.data_ptr() for each in addresses}) == 1


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    ("image", "geometry"),
    [
        ((1, 1), {"kernel_size": 3, "padding": 1}),
        ((2, 2), {"kernel_size": 3, "padding": 1, "stride": 2}),
        ((2, 2), {"kernel_size": 1, "stride": 2}),
        ((3, 1), {"kernel_size": (3, 5), "padding": (0, 2)}),
        ((1, 1), {"kernel_size": 1, "padding": 1, "stride": 3}),
        ((1, 1), {"kernel_size": 3, "padding": 2, "dilation": 2}),
        ((1, 1), {"kernel_size": 3, "padding": 1, "groups": 2}),
    ],
)
def test_a_convolution_with_one_output_pixel_has_autograds_gradient(image, geometry, layout):
    torch.manual_seed(0)
    plain, deferred = nn.Conv2d(32, 48, **geometry).double(), DeferredGradients(lambda: 1)
    layer = copy.deepcopy(plain).to(memory_format=layout)
    deferred.install([layer])
    for batch in torch.randn(2, 3, 32, *image).double():
        for each in (plain, layer):
            each(batch.contiguous(memory_format=layout)).square().sum().backward()
        assert deferred.compute()
        torch.testing.assert_close(layer.weight.grad, plain.weight.grad)
        assert layer.weight.grad.stride() == layer.weight.stride()


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize(
    ("make", "shape"),
    [(lambda: nn.Linear(16, 16), (2, 16)), (lambda: nn.Conv2d(8, 8, 3, padding=1), (2, 8, 2, 2))],
)
def test_a_gradient_that_forward_takes_adds_nothing_to_the_weights(make, shape, create_graph):
    def gradients(is_deferred):
        torch.manual_seed(0)
        layer, value, deferred = make(), torch.randn(shape, requires_grad=True), DeferredGradients(lambda: 1)
        deferred.install([layer] if is_deferred else [])
        [slope] = torch.autograd.grad(layer(value).square().sum(), value, create_graph=create_graph)
        layer(value * (1 + slope)).tanh().sum().backward()
        assert deferred.compute() == is_deferred
        return layer.weight.grad, layer.bias.grad, value.grad

    torch.testing.assert_close(gradients(True), gradients(False))

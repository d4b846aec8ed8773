"""Measuring the first step does not disturb the model, and predicts the peak of the later ones."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from dsbatch.device.activations import measuring_first_step, state_bytes
from dsbatch.device.cpu_meter import CpuMeter


class IntoMainGrad(torch.autograd.Function):
    """As Megatron's linear layer with `gradient_accumulation_fusion`."""

    @staticmethod
    def forward(context, value, weight):
        context.save_for_backward(value, weight)
        return value @ weight.T

    @staticmethod
    def backward(context, gradient):
        value, weight = context.saved_tensors
        weight.main_grad += gradient.T @ value
        return None, None


def test_a_saved_weight_keeps_its_attributes_and_torch_func_runs():
    model = nn.Linear(4, 3, bias=False)
    model.weight.main_grad = torch.zeros(3, 4)
    with measuring_first_step(model, None, CpuMeter()) as memory:
        value = torch.func.grad(lambda each: each.square().sum())(torch.ones(2, 4))
        IntoMainGrad.apply(value, model.weight).sum().backward()
    assert torch.equal(model.weight.main_grad, torch.full((3, 4), 4.0))
    assert memory.saved_bytes == value.nbytes


def test_a_checkpoint_counts_by_its_input_and_is_not_recomputed_for_the_count():
    model, calls = nn.Sequential(nn.Linear(4, 100), nn.Tanh(), nn.Linear(100, 1)), []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    with measuring_first_step(model, None, CpuMeter()) as memory:
        checkpoint(model, torch.ones(8, 4), use_reentrant=False).sum().backward()
    assert (memory.saved_bytes, len(calls)) == (8 * 4 * 4, 2)


def test_the_state_of_each_parameter_group_counts_once():
    model, passes_bytes = nn.Linear(100, 100), 10_000
    optimizer = torch.optim.Adam([{"params": [model.weight]}, {"params": [model.bias]}])
    meter = SimpleNamespace(peak_bytes=lambda: passes_bytes + state_bytes(optimizer, torch.device("cpu")))
    with measuring_first_step(model, optimizer, meter) as memory:
        model(torch.ones(100)).sum().backward()
        for group in (groups := optimizer.param_groups):  # As ZeRO steps them.
            optimizer.param_groups = [group]
            optimizer.step()
        optimizer.param_groups = groups
    assert memory.later_peak_bytes == meter.peak_bytes()

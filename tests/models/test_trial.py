"""A model's layers do on the GPU what the model does there, even if it is too large to be traced there."""

import pytest
import torch
from torch import nn

from dsbatch.errors import SettingError
from dsbatch.models.layers import Layer
from dsbatch.models.tracing.convert import convert
from dsbatch.models.trial import run_trial
from dsbatch.units import MIB
from tests.models import written_for_gpus as models
from tests.models import zoo

GPU = torch.device("cuda", 0)
NAMES = ["GlobalDevice", "AsksIsCuda", "AsksDeviceType", "AsksType", "AsksIndex", "ComputesOnTheHost"]
NAMES += ["caching", "caching_a_pair", "MovesIfNeeded", "MovesItsAttribute", "Hooking"]


def layers_on_the_gpu(plans):
    return nn.Sequential(*(Layer(plan, plan.parts) for plan in plans)).to(GPU)


@pytest.mark.parametrize("fits", [True, False])
@pytest.mark.parametrize("name", NAMES)
def test_the_layers_compute_what_the_model_does_on_the_gpu(gpu, name, fits):
    inputs = torch.randn(5, 6)
    torch.manual_seed(0)
    expected = getattr(models, name)().to(GPU)(inputs.to(GPU)).cpu()
    torch.manual_seed(0)
    model = getattr(models, name)()
    if not fits:
        model.register_buffer("unused", torch.zeros(16 * MIB))
        torch.cuda.set_per_process_memory_fraction(0.0005)
    plans = convert(model, inputs, name, GPU)
    assert len(plans) > 1
    assert all(parameter.is_cpu for parameter in model.parameters())
    torch.testing.assert_close(layers_on_the_gpu(plans)(inputs.to(GPU)).cpu(), expected)


@pytest.mark.parametrize("fits", [True, False])
def test_a_language_model_has_the_same_layers_as_on_the_host(gpu, fits):
    tokens = torch.randint(5, (4, 5))
    on_host = convert(zoo.gpt2(), tokens, "gpt2")
    torch.cuda.set_per_process_memory_fraction(1.0 if fits else 0.0)
    on_gpu = convert(zoo.gpt2(), tokens, "gpt2", GPU)
    assert [list(plan.names.values()) for plan in on_gpu] == [list(plan.names.values()) for plan in on_host]
    assert torch.cuda.memory_reserved() == 0


def test_the_name_of_a_type_follows_the_layers_precision(gpu):
    layers = layers_on_the_gpu(convert(models.AsksType(), torch.randn(2, 6), "model", GPU)).bfloat16()
    assert layers(torch.ones(2, 6, device=GPU).bfloat16()).dtype == torch.bfloat16


def test_a_tensor_that_the_model_leaves_on_the_host_is_named_as_the_cause(gpu):
    with pytest.raises(SettingError, match=r"same device.*Register that tensor as a buffer"):
        convert(models.Forgetful(), torch.randn(2, 6), "model", GPU)


def test_a_fixed_gpu_is_named_as_the_cause(gpu, monkeypatch):
    monkeypatch.setattr(models, "DEVICE", "cuda:0")
    with pytest.raises(SettingError, match='write "cuda" with no number'):
        convert(models.GlobalDevice(), torch.randn(2, 6), "model", torch.device("cuda", 1))


def test_cudnn_is_off_while_the_gpu_is_only_pretended(gpu):
    torch.cuda.set_per_process_memory_fraction(0.0)
    assert run_trial(nn.LSTM(2, 2), GPU, lambda: torch.backends.cudnn.enabled) is False
    assert torch.backends.cudnn.enabled


def test_weights_that_the_first_pass_sets_come_back_to_the_host(gpu):
    model = nn.Sequential(nn.LazyLinear(3), nn.Embedding(2, 3, max_norm=0.1))

    def first_pass():
        model[0](torch.ones(1, 4, device=GPU))
        model[1](torch.arange(2, device=GPU))

    run_trial(model, GPU, first_pass)
    assert (model[0].weight.shape, model[0].weight.is_cpu) == ((3, 4), True)
    assert model[1].weight.norm(dim=1).max() < 0.11


def test_autocast_in_traced_code_is_refused_by_name(gpu):
    class Casting(models.Plain):
        def middle(self, value):
            with torch.autocast("cuda"):
                return value * 2

    with pytest.raises(SettingError, match="turns autocast on"):
        convert(Casting(), torch.randn(2, 6), "model", GPU)

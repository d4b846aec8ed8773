import pytest

from dsbatch.errors import DsbatchError
from dsbatch.integrations.deepspeed.optimizers import usable_optimizer

NO_NVCC = "MissingCUDAException: CUDA_HOME does not exist"


def params(kind, given, failure=None, asked=None, **config):
    def failure_of(builder):
        assert builder == asked
        return failure

    return usable_optimizer({"optimizer": {"type": kind, "params": given}, **config}, "cuda", failure_of)[
        "params"
    ]


@pytest.mark.parametrize("fused", [True, False])
def test_fused_asks_for_pytorchs_adam_with_deepspeeds_defaults(fused):
    assert params("AdamW", {"fused": fused}) == {"fused": fused, "torch_adam": True, "weight_decay": 0}


def test_deepspeeds_adam_is_used_where_it_can_be_built():
    assert params("Adam", {"lr": 1}, None, "FusedAdamBuilder") == {"lr": 1}
    assert params("Adam", {"lr": 1}, NO_NVCC, "FusedAdamBuilder")["torch_adam"]
    offload = {"zero_optimization": {"offload_optimizer": {"device": "cpu"}}}
    assert params("Adam", {}, NO_NVCC, "CPUAdamBuilder", **offload)["torch_adam"]
    assert params("SGD", {"fused": True}) == {"fused": True}


@pytest.mark.parametrize(
    ("kind", "given", "builder"),
    [("Lamb", {}, "FusedLambBuilder"), ("Adam", {"bias_correction": False}, "FusedAdamBuilder")],
)
def test_one_that_pytorch_does_not_have_gets_the_cause_and_the_fix(kind, given, builder):
    with pytest.raises(DsbatchError, match=r"CUDA_HOME does not exist.*Install the CUDA toolkit"):
        params(kind, given, NO_NVCC, builder)
